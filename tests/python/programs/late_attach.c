/* Loads vramp into a process whose other threads are busy or asleep: late_attach LIBRARY SCENARIO.
 * It prints what vramp_init said, and exits with a message if anything else goes wrong. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <vramp.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define HOUR 3600
#define SIGSETXID 33

static int (*cuCtxSetCurrent)(void *);
static int (*cuMemAlloc_v2)(uint64_t *, size_t);
static int (*cuMemFree_v2)(uint64_t);
static int (*cuMemsetD32_v2)(uint64_t, unsigned, size_t);
static int (*cuMemcpyDtoH_v2)(void *, uint64_t, size_t);
static void *context, *vramp;
static const char *library;
static atomic_bool stopping;

static void *find(void *handle, const char *name) {
    void *address = dlsym(handle, name);
    CHECK(address);
    return address;
}

static void start_driver(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(driver);
    int (*init)(unsigned) = find(driver, "cuInit");
    int (*retain)(void **, int) = find(driver, "cuDevicePrimaryCtxRetain");
    cuCtxSetCurrent = find(driver, "cuCtxSetCurrent");
    cuMemAlloc_v2 = find(driver, "cuMemAlloc_v2");
    cuMemFree_v2 = find(driver, "cuMemFree_v2");
    cuMemsetD32_v2 = find(driver, "cuMemsetD32_v2");
    cuMemcpyDtoH_v2 = find(driver, "cuMemcpyDtoH_v2");
    CHECK(init(0) == 0 && retain(&context, 0) == 0 && cuCtxSetCurrent(context) == 0);
}

static void use_memory(void) {
    static atomic_uint tags;
    unsigned tag = ++tags, found;
    uint64_t block;
    CHECK(cuMemAlloc_v2(&block, 4096) == 0 && cuMemsetD32_v2(block, tag, 1024) == 0);
    CHECK(cuMemcpyDtoH_v2(&found, block, sizeof found) == 0 && found == tag);
    CHECK(cuMemFree_v2(block) == 0);
}

static void attach(void) {
    CHECK(vramp = dlopen(library, RTLD_NOW));
    __typeof__(vramp_init) *init = find(vramp, "vramp_init");
    __typeof__(vramp_last_error) *last_error = find(vramp, "vramp_last_error");
    vramp_error_t code = init(NULL);
    printf("%s\n", code == VRAMP_OK ? "attached" : last_error());
    CHECK(code == VRAMP_OK || code == VRAMP_ERROR_UNSUPPORTED);
    use_memory();
}

static void check_served(uint64_t least) {
    __typeof__(vramp_stats) *read_stats = find(vramp, "vramp_stats");
    vramp_stats_t stats = {.struct_size = sizeof stats};
    CHECK(read_stats(0, &stats) == VRAMP_OK && stats.plain_allocations >= least && stats.live_allocations == 0);
}

static void block_signals(void) {
    sigset_t all;
    sigfillset(&all);
    CHECK(pthread_sigmask(SIG_BLOCK, &all, NULL) == 0);
}

/* Unlike the C library's call, this also blocks the signals that the library keeps for itself. */
static void set_raw_mask(uint64_t mask) { CHECK(syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, 8) == 0); }

/* A thread that repeats its job until it is stopped. */
struct worker {
    void (*job)(void);
    void (*prepare)(void);
    pthread_t thread;
    atomic_long rounds;
};

static void *work(void *argument) {
    struct worker *worker = argument;
    CHECK(cuCtxSetCurrent(context) == 0);
    if (worker->prepare) worker->prepare();
    for (; !stopping; worker->rounds++) worker->job();
    return NULL;
}

static void await_progress(struct worker *workers, size_t count) {
    for (size_t index = 0; index < count; index++)
        for (long before = workers[index].rounds; workers[index].rounds < before + 2;) usleep(100);
}

static void attach_among(struct worker *workers, size_t count) {
    for (size_t index = 0; index < count; index++)
        CHECK(pthread_create(&workers[index].thread, NULL, work, &workers[index]) == 0);
    await_progress(workers, count);
    attach();
    await_progress(workers, count);
    stopping = true;
    for (size_t index = 0; index < count; index++) CHECK(pthread_join(workers[index].thread, NULL) == 0);
}

/* It returns at once, so the thread is often in the entry point's first bytes. */
static void free_nothing(void) {
    for (int call = 0; call < 1000; call++) CHECK(cuMemFree_v2(0) == 0);
}

static void nap_and_free(void) {
    usleep(50);
    free_nothing();
}

static void *live_briefly(void *unused) {
    CHECK(cuCtxSetCurrent(context) == 0);
    free_nothing();
    return unused;
}

static void start_and_end_a_thread(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, live_briefly, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void use_malloc(void) {
    void *volatile block = malloc(100000);
    free(block);
}

static void use_loader(void) { CHECK(dlsym(RTLD_DEFAULT, "malloc")); }

static void calling(void) {
    struct worker workers[] = {
        {.job = use_memory},   {.job = use_memory, .prepare = block_signals},
        {.job = free_nothing}, {.job = free_nothing, .prepare = block_signals},
        {.job = nap_and_free}, {.job = start_and_end_a_thread},
    };
    attach_among(workers, COUNT(workers));
    check_served(3);
}

static void holding_locks(void) {
    struct worker workers[] = {{.job = use_malloc}, {.job = use_malloc, .prepare = block_signals}, {.job = use_loader}};
    attach_among(workers, COUNT(workers));
    check_served(1);
}

static void become_unreachable(void) { set_raw_mask(UINT64_MAX); }

static void unreachable_and_calling(void) {
    attach_among(&(struct worker){.job = nap_and_free, .prepare = become_unreachable}, 1);
}

static sem_t ready, go;

static void *sleep_unreachable(void *unused) {
    become_unreachable();
    CHECK(cuCtxSetCurrent(context) == 0 && sem_post(&ready) == 0 && sem_wait(&go) == 0);
    /* The signal that could not be delivered arrives now. */
    set_raw_mask(0);
    use_memory();
    return unused;
}

static void unreachable_and_asleep(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, sleep_unreachable, NULL) == 0 && sem_wait(&ready) == 0);
    attach();
    CHECK(sem_post(&go) == 0 && pthread_join(thread, NULL) == 0);
    check_served(2);
}

static void in_poll(void) { poll(NULL, 0, -1); }
static void in_select(void) { select(0, NULL, NULL, NULL, &(struct timeval){.tv_sec = HOUR}); }
static void in_epoll(void) { epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1); }
static void in_sleep(void) { sleep(HOUR); }
static void in_pause(void) { pause(); }
static void in_semaphore(void) { sem_timedwait(&go, &(struct timespec){.tv_sec = time(NULL) + HOUR}); }
static void in_raw_poll(void) { syscall(SYS_poll, NULL, 0, -1); }
static void in_long_poll(void) { poll(NULL, 0, HOUR * 1000); }

static void in_long_poll_with_signals_blocked(void) {
    block_signals();
    in_long_poll();
}

static void in_read(void) {
    int ends[2];
    CHECK(pipe(ends) == 0 && read(ends[0], &(char){0}, 1) < 0);
}

static void in_signal_wait(void) {
    sigset_t all;
    sigfillset(&all);
    block_signals();
    sigwaitinfo(&all, NULL);
}

struct sleeper {
    const char *name;
    void (*wait)(void);
    atomic_long task;
    atomic_bool woke;
};

static void *fall_asleep(void *argument) {
    struct sleeper *sleeper = argument;
    sleeper->task = syscall(SYS_gettid);
    sleeper->wait();
    sleeper->woke = true;
    return NULL;
}

static char state_of(long task) {
    char path[64], state = '?';
    snprintf(path, sizeof path, "/proc/self/task/%ld/stat", task);
    FILE *file = fopen(path, "r");
    if (file) CHECK(fscanf(file, "%*d %*s %c", &state) <= 1 && fclose(file) == 0);
    return state;
}

static void await_sleep(struct sleeper *sleeper) {
    while (!sleeper->woke && state_of(sleeper->task) != 'S') usleep(100);
}

/* Also prints the waits that ended. */
static void sleeping(void) {
#define SLEEPER(function) {.name = #function, .wait = function}
    static struct sleeper sleepers[] = {
        SLEEPER(in_poll),     SLEEPER(in_select),    SLEEPER(in_epoll),
        SLEEPER(in_sleep),    SLEEPER(in_pause),     SLEEPER(in_semaphore),
        SLEEPER(in_raw_poll), SLEEPER(in_long_poll), SLEEPER(in_long_poll_with_signals_blocked),
        SLEEPER(in_read),     SLEEPER(in_signal_wait),
    };
    for (size_t index = 0; index < COUNT(sleepers); index++) {
        CHECK(pthread_create(&(pthread_t){0}, NULL, fall_asleep, &sleepers[index]) == 0);
        await_sleep(&sleepers[index]);
    }
    attach();
    for (size_t index = 0; index < COUNT(sleepers); index++) {
        await_sleep(&sleepers[index]);
        if (sleepers[index].woke) printf("%s\n", sleepers[index].name);
    }
}

static atomic_int signals_handled;
static void count_signal(int signal) { signals_handled += signal != 0; }

static void handling_signals(void) {
    struct sigaction action = {.sa_handler = count_signal};
    int handlers = 0;
    for (int signal = 1; signal <= SIGRTMAX; signal++) handlers += sigaction(signal, &action, NULL) == 0;
    static struct sleeper bystander = SLEEPER(in_read);
    struct worker caller = {.job = free_nothing};
    attach_among(&caller, 1);
    CHECK(signals_handled == 0);
    for (int signal = 1; signal <= SIGRTMAX; signal++)
        if (signal != SIGKILL && signal != SIGSTOP) raise(signal);
    CHECK(signals_handled == handlers);

    /* This hangs unless the C library's own handler runs on the other thread. */
    CHECK(pthread_create(&(pthread_t){0}, NULL, fall_asleep, &bystander) == 0);
    await_sleep(&bystander);
    CHECK(setgid(getgid()) == 0);
}

static pthread_t main_thread;

static void *outlive_main(void *unused) {
    CHECK(pthread_join(main_thread, NULL) == 0);
    CHECK(cuCtxSetCurrent(context) == 0);
    attach();
    exit(0);
    return unused;
}

static void main_ended(void) {
    main_thread = pthread_self();
    CHECK(pthread_create(&(pthread_t){0}, NULL, outlive_main, NULL) == 0);
    pthread_exit(NULL);
}

static void alone(void) {
    uint64_t before[4], after[4];
    CHECK(syscall(SYS_rt_sigaction, SIGSETXID, NULL, before, 8) == 0);
    attach();
    CHECK(syscall(SYS_rt_sigaction, SIGSETXID, NULL, after, 8) == 0 && memcmp(before, after, sizeof after) == 0);
}

int main(int count, char **arguments) {
#define SCENARIO(function) {#function, function}
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
        SCENARIO(calling),  SCENARIO(holding_locks),    SCENARIO(unreachable_and_calling), SCENARIO(alone),
        SCENARIO(sleeping), SCENARIO(handling_signals), SCENARIO(unreachable_and_asleep),  SCENARIO(main_ended),
    };
    CHECK(count == 3 && sem_init(&ready, 0, 0) == 0 && sem_init(&go, 0, 0) == 0);
    library = arguments[1];
    start_driver();
    for (size_t index = 0; index < COUNT(scenarios); index++)
        if (strcmp(arguments[2], scenarios[index].name) == 0) return scenarios[index].run(), 0;
    CHECK(!"a known scenario");
}
