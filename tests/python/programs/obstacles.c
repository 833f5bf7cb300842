/* A preloaded library that makes patching hard, as these variables ask. A change is an mprotect to writable code.
 *
 *   REFUSE_FIRST, REFUSE_LAST  The changes in this range, counted from 1, fail.
 *   UNDO                       What is written during this change is undone, as by a rival patcher.
 *   HIDE                       Paths that contain this text cannot be opened.
 *   MOST_MAP_READS             Opening /proc/self/maps more often than this ends the process.
 *   FORBID_MALLOC              Any thread's malloc between the first change and a later one ends the process.
 *   FORBID_FIXED               Mapping code over whatever is at an address ends the process.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t size);

static atomic_long mallocs;
static long changes;

static long setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }

void *malloc(size_t size) {
    mallocs++;
    return __libc_malloc(size);
}

int mprotect(void *address, size_t size, int protection) {
    static char before[8192];
    static long mallocs_at_first;
    if ((protection & PROT_WRITE) && (protection & PROT_EXEC)) {
        if (++changes == 1) mallocs_at_first = mallocs;
        if (setting("FORBID_MALLOC") && mallocs != mallocs_at_first) {
            fputs("malloc was called during patching\n", stderr);
            _exit(1);
        }
        if (changes >= setting("REFUSE_FIRST") && changes <= setting("REFUSE_LAST")) return errno = EACCES, -1;
        if (size <= sizeof before) memcpy(before, address, size);
    } else if ((protection & PROT_EXEC) && changes > 0 && changes == setting("UNDO")) {
        memcpy(address, before, size);
    }
    return syscall(SYS_mprotect, address, size, protection);
}

void *mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
    if ((protection & PROT_EXEC) && (flags & MAP_FIXED) && setting("FORBID_FIXED")) {
        fputs("code was mapped with MAP_FIXED\n", stderr);
        _exit(1);
    }
    return (void *)syscall(SYS_mmap, address, size, protection, flags, descriptor, offset);
}

int open64(const char *path, int flags, ...) {
    if (getenv("HIDE") && strstr(path, getenv("HIDE"))) return errno = ENOENT, -1;
    static long map_reads;
    if (setting("MOST_MAP_READS") && strcmp(path, "/proc/self/maps") == 0 && ++map_reads > setting("MOST_MAP_READS")) {
        fputs("the mappings were read too often\n", stderr);
        _exit(1);
    }
    va_list rest;
    va_start(rest, flags);
    int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
    va_end(rest);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
