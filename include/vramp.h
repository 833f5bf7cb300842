/* vramp: a drop-in GPU memory manager. SPDX-License-Identifier: MIT
 *
 * Any thread may call any function, unless its comment says otherwise. Outputs are written only on success.
 * Handles are checked, so a stale one is an error. Structs start with their own size, so that they can grow.
 */

#ifndef VRAMP_H
#define VRAMP_H

/* Generated from src/capi. `UPDATE_HEADER=1 cargo test --test header` rewrites it. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * A graph flag: `vramp_graph_pop` reports a break as `VRAMP_ERROR_GRAPH_BREAK`.
 */
#define VRAMP_GRAPH_STRICT 1

/**
 * A graph flag: the CUDA graphs that are captured in its scopes never run at the same time, as when they are all
 * launched on one stream. They then share their scratch memory.
 */
#define VRAMP_GRAPH_SERIAL_CAPTURES 2

/**
 * A graph flag, for finding breaks: an allocation that is a break fails as if memory had run out.
 */
#define VRAMP_GRAPH_REFUSE_BREAKS 4

/**
 * Leaves a weight's offset to vramp.
 */
#define VRAMP_ANY_OFFSET 18446744073709551615ull

/**
 * A source flag: vramp page-locks none of it, which leaves that to the program. What is not locked is copied slowly.
 */
#define VRAMP_SOURCE_NEVER_LOCK 1

/**
 * A source flag: vramp copies the bytes into host memory of its own during the call, and never reads the source again.
 */
#define VRAMP_SOURCE_COPY 2

/**
 * The most weights, counting repeats, that an order can name.
 */
#define VRAMP_MAX_ORDER 16777216

/**
 * The most pages that a problem's weights may span, and that its order may name, counting repeats.
 */
#define VRAMP_MAX_PLAN_PAGES 16777216

/**
 * In a plan, a page that has memory of its own.
 */
#define VRAMP_PLAN_RESIDENT -1

/**
 * In a plan, a page that no weight touches.
 */
#define VRAMP_PLAN_UNUSED -2

/**
 * The signature of a fault that found no room.
 */
#define VRAMP_MISS 0

/**
 * A region flag: its page-out callback may also run inside the program's own allocation calls. Set it only if the
 * callback needs no lock that a thread may hold while it allocates.
 */
#define VRAMP_REGION_PAGE_OUT_IN_HOOKS 1

/**
 * A region flag: vramp may choose which weights miss, so that their copies overlap compute. It is for a program that
 * computes on the default stream, and copies its misses through two buffers in turn. It cannot go with a callback.
 */
#define VRAMP_REGION_SPREAD_MISSES 2

/**
 * The most streams that one unpin can name.
 */
#define VRAMP_MAX_STREAMS 1024

#define VRAMP_PAGE_RESIDENT 1

#define VRAMP_PAGE_PINNED 2

/**
 * The most weights that a model or a plan may have.
 */
#define VRAMP_MAX_WEIGHTS (1 << 20)

/**
 * The outcome of a call. The numbers never change, and later versions may add more.
 */
typedef enum vramp_error_t {
    VRAMP_OK = 0,
    /**
     * A null pointer, an unreadable size, or a range or device that does not exist.
     */
    VRAMP_ERROR_INVALID_ARGUMENT = 1,
    /**
     * The handle is null, destroyed, or of another type.
     */
    VRAMP_ERROR_INVALID_HANDLE = 2,
    /**
     * Neither the CUDA driver nor the HIP runtime can be loaded.
     */
    VRAMP_ERROR_NO_DRIVER = 3,
    /**
     * The program has no context on the device. vramp never makes one.
     */
    VRAMP_ERROR_NO_CONTEXT = 4,
    /**
     * This driver or system cannot do what was asked, or another copy of vramp is loaded.
     */
    VRAMP_ERROR_UNSUPPORTED = 5,
    VRAMP_ERROR_OUT_OF_MEMORY = 6,
    VRAMP_ERROR_OUT_OF_ADDRESSES = 7,
    /**
     * A driver call failed. The message has its name and code.
     */
    VRAMP_ERROR_DRIVER = 8,
    /**
     * No fault of exactly this range is pinned, or the weight is not acquired.
     */
    VRAMP_ERROR_NOT_PINNED = 9,
    /**
     * The graph is not open where it must be, or is open where it must not be.
     */
    VRAMP_ERROR_GRAPH_STATE = 10,
    /**
     * A strict graph had a break. The scope is closed, and the graph can still be used.
     */
    VRAMP_ERROR_GRAPH_BREAK = 11,
    /**
     * A page-out callback failed. Its page is still resident and intact.
     */
    VRAMP_ERROR_CALLBACK_FAILED = 12,
    /**
     * The call is not allowed inside a page-out callback.
     */
    VRAMP_ERROR_IN_CALLBACK = 13,
    /**
     * A documented limit on size or nesting was passed.
     */
    VRAMP_ERROR_LIMIT_EXCEEDED = 14,
    /**
     * A callback on another thread does not return, or queued work cannot be waited for, as during a capture.
     */
    VRAMP_ERROR_TIMEOUT = 15,
    /**
     * A bug in vramp. Every later call that needs a device fails with it too.
     */
    VRAMP_ERROR_INTERNAL = 16,
    /**
     * A file is missing, short, changed, replaced, unreadable or unwritable. The message has its name and the offset.
     */
    VRAMP_ERROR_FILE = 17,
    /**
     * The host budget has no room.
     */
    VRAMP_ERROR_OUT_OF_HOST_MEMORY = 18,
    /**
     * The call needs device memory, and `vramp_sleep` has given it all back.
     */
    VRAMP_ERROR_ASLEEP = 19,
} vramp_error_t;

/**
 * A file that is open for uploads to any device. Threads may share it.
 */
typedef struct vramp_file_t vramp_file_t;

/**
 * Remembers the stream-ordered allocations of each scope, and replays them at the same addresses.
 */
typedef struct vramp_graph_t vramp_graph_t;

/**
 * Host memory that grows and shrinks at a fixed address, and whose parts can be page-locked.
 */
typedef struct vramp_host_buffer_t vramp_host_buffer_t;

/**
 * A registered callback.
 */
typedef struct vramp_listener_t vramp_listener_t;

/**
 * Read-only weights with sources. vramp keeps resident as many as fit, and streams the rest ahead of their use.
 */
typedef struct vramp_model_t vramp_model_t;

/**
 * Reserved addresses for one model's weights, backed a page at a time.
 */
typedef struct vramp_region_t vramp_region_t;

/**
 * A buffer that grows in place and is never evicted.
 */
typedef struct vramp_scratch_t vramp_scratch_t;

/**
 * A `CUstream` or `cudaStream_t`. Null is the legacy default stream; pass `CU_STREAM_PER_THREAD` for the other.
 */
typedef void *vramp_stream_t;

/**
 * A graph's figures since it was made or reset.
 */
typedef struct vramp_graph_stats_t {
    /**
     * Set this to the size of the struct before the call.
     */
    size_t struct_size;
    uint64_t passes;
    /**
     * Allocations that got their remembered address.
     */
    uint64_t replayed;
    /**
     * Allocations for which the graph chose a new address.
     */
    uint64_t placed;
    /**
     * Allocations inside a scope that the graph left to the heap.
     */
    uint64_t heap_served;
    /**
     * Visits that departed from every remembered sequence.
     */
    uint64_t breaks;
    /**
     * Allocations that outlived their scope.
     */
    uint64_t rogues;
    /**
     * Rogues that have not been freed yet.
     */
    uint64_t live_rogues;
    /**
     * Steps remembered now.
     */
    size_t steps;
    /**
     * Bytes live now among those allocated inside its scopes.
     */
    size_t used_bytes;
    size_t peak_used_bytes;
    /**
     * Device memory that the graph holds.
     */
    size_t held_bytes;
    /**
     * Addresses mapped onto that memory.
     */
    size_t address_bytes;
    /**
     * Open scopes, counting the root.
     */
    size_t depth;
} vramp_graph_stats_t;

/**
 * A region or a model that has lost weights. The other of the two is null.
 */
typedef struct vramp_drop_t {
    struct vramp_region_t *region;
    struct vramp_model_t *model;
    size_t bytes;
} vramp_drop_t;

/**
 * Receives one batch, which lasts until it returns. It runs with no lock held and may call anything: at the end of a
 * call to vramp, or else within a second on vramp's own thread. It never runs inside the program's allocation calls.
 */
typedef void (*vramp_on_drop_t)(void *user_data, const struct vramp_drop_t *drops, size_t count);

typedef struct vramp_model_options_t {
    /**
     * Set this to the size of the struct.
     */
    size_t struct_size;
    /**
     * The most device memory that the model may plan for. Zero is whatever the cap and the headroom leave.
     */
    size_t budget;
    /**
     * The part of the budget to leave for activations. With zero, vramp sees what they take and adapts.
     */
    size_t activation_bytes;
} vramp_model_options_t;

/**
 * Where a weight's bytes come from. Set either `host` or `path`.
 */
typedef struct vramp_source_t {
    /**
     * Set this to the size of the struct.
     */
    size_t struct_size;
    /**
     * Without `VRAMP_SOURCE_COPY` it must stay valid and unchanged for as long as it is the weight's source.
     */
    const void *host;
    /**
     * The file is opened at once, and stays open as long.
     */
    const char *path;
    uint64_t file_offset;
    uint64_t flags;
} vramp_source_t;

/**
 * A weight's number. Each model counts from zero, in the order of declaration.
 */
typedef size_t vramp_weight_t;

/**
 * A device address, like `CUdeviceptr`.
 */
typedef uint64_t vramp_address_t;

/**
 * What a plan would do.
 */
typedef struct vramp_estimate_t {
    /**
     * Set this to the size of the struct before the call.
     */
    size_t struct_size;
    /**
     * The smallest budget that would work at all.
     */
    size_t least_budget;
    size_t resident_bytes;
    size_t ring_bytes;
    /**
     * Copied in each pass. Zero means that the model fits.
     */
    size_t streamed_bytes;
    /**
     * Host memory that the sources occupy. Files take none.
     */
    size_t host_bytes;
    /**
     * File bytes that are read again in each pass, and so should fit in the page cache.
     */
    size_t page_cache_bytes;
    /**
     * One pass, once the resident weights are loaded.
     */
    uint64_t pass_ns;
    /**
     * The part of `page_cache_bytes` that will not stay in RAM. Reading it counts towards `pass_ns`.
     */
    size_t storage_bytes;
} vramp_estimate_t;

/**
 * A model's figures since it was made.
 */
typedef struct vramp_model_stats_t {
    /**
     * Set this to the size of the struct before the call.
     */
    size_t struct_size;
    /**
     * The device address of offset zero. It never changes.
     */
    size_t base;
    size_t weights;
    size_t weight_bytes;
    /**
     * The memory that the present plan was made for. Zero before the first.
     */
    size_t budget;
    size_t resident_bytes;
    size_t ring_bytes;
    /**
     * What the present plan copies in each pass. Zero when everything fits.
     */
    size_t streamed_bytes;
    uint64_t acquires;
    /**
     * Acquires that found a weight not prefetched.
     */
    uint64_t demand_loads;
    /**
     * Plans computed. One that was found in the cache does not count.
     */
    uint64_t plans;
    /**
     * Pages that had to leave their planned slot, or had none.
     */
    uint64_t remaps;
    /**
     * Memory that was taken for other allocations.
     */
    size_t evicted_bytes;
    /**
     * Everything copied to the device, resident weights included.
     */
    size_t copied_bytes;
    /**
     * How long those copies took, as far as they have finished.
     */
    uint64_t link_busy_ns;
    /**
     * How long the acquiring streams stood waiting for them.
     */
    uint64_t compute_wait_ns;
} vramp_model_stats_t;

/**
 * A model for `vramp_plan`. Its weights lie in a row of pages, and are copied from page-locked memory.
 */
typedef struct vramp_problem_t {
    /**
     * Set this to the size of the struct.
     */
    size_t struct_size;
    /**
     * The unit in which memory is given out, up to 4 GiB.
     */
    size_t page_size;
    size_t weight_count;
    /**
     * Where each weight starts. Weights may share a page, but no byte.
     */
    const size_t *offsets;
    const size_t *sizes;
    /**
     * The steps of a pass, as for `vramp_model_set_order`.
     */
    const vramp_weight_t *order;
    const size_t *step_sizes;
    size_t step_count;
    /**
     * The device memory for weights, resident and streamed.
     */
    size_t budget;
    double link_bytes_per_second;
    /**
     * A pass with every weight resident, or zero if that is unknown.
     */
    double compute_seconds;
    /**
     * The time of each step, which takes precedence, or null.
     */
    const double *step_seconds;
} vramp_problem_t;

/**
 * Settings for `vramp_init`. Each is text as on the command line ("8G", "80%", "0=8G,1=20G"), or null for no change.
 */
typedef struct vramp_settings_t {
    /**
     * Set this to the size of the struct.
     */
    size_t struct_size;
    /**
     * The most device memory that the process may allocate. "0" removes the cap.
     */
    const char *max_vram;
    /**
     * What is kept free on the device for other programs.
     */
    const char *headroom;
    /**
     * The most host memory that vramp may lock or fill. "0" is the default, three quarters of what is available.
     */
    const char *max_host;
    /**
     * Any settings that can change, by name, as in {"max_vram=8G", NULL}. The list ends with a null.
     */
    const char *const *named;
} vramp_settings_t;

/**
 * One device's figures. A device that vramp has not been used on reports zeros.
 */
typedef struct vramp_stats_t {
    /**
     * Set this to the size of the struct before the call.
     */
    size_t struct_size;
    size_t device;
    /**
     * The physical device's memory.
     */
    size_t total_bytes;
    /**
     * Zero when there is no cap.
     */
    size_t cap_bytes;
    size_t headroom_bytes;
    /**
     * All that counts toward the cap: the sum of the next six fields.
     */
    size_t held_bytes;
    size_t heap_bytes;
    size_t graph_bytes;
    size_t weight_bytes;
    size_t scratch_bytes;
    /**
     * Allocations that the driver served.
     */
    size_t driver_bytes;
    /**
     * Pages on their way back to the driver.
     */
    size_t pooled_bytes;
    /**
     * What live allocations asked for, of `heap_bytes` and `spilled_bytes`.
     */
    size_t heap_used_bytes;
    size_t peak_held_bytes;
    /**
     * The part of `held_bytes` that is free for any use.
     */
    size_t idle_bytes;
    /**
     * Address space reserved from the driver.
     */
    size_t address_bytes;
    size_t live_allocations;
    /**
     * `cuMemAlloc` calls that the heap served.
     */
    uint64_t plain_allocations;
    /**
     * `cuMemAllocAsync` calls that the heap served.
     */
    uint64_t ordered_allocations;
    /**
     * `cuMemAllocAsync` calls that a malloc graph served.
     */
    uint64_t graph_allocations;
    /**
     * Calls that the driver served and vramp counted.
     */
    uint64_t driver_allocations;
    /**
     * Calls that went to the driver because mapping failed.
     */
    uint64_t driver_fallbacks;
    uint64_t frees;
    /**
     * Allocations that failed.
     */
    uint64_t refusals;
    uint64_t faults;
    uint64_t misses;
    size_t evicted_bytes;
    /**
     * Pages mapped.
     */
    uint64_t maps;
    /**
     * Pages unmapped.
     */
    uint64_t unmaps;
    /**
     * Mapping calls repeated after "not ready".
     */
    uint64_t retries;
    /**
     * Unmaps and releases that the driver refused. Their pages are set aside and tried again.
     */
    uint64_t failed_releases;
    /**
     * Host memory under live allocations that did not fit.
     */
    size_t spilled_bytes;
    /**
     * Allocations that got any.
     */
    uint64_t spills;
    /**
     * Device memory whose bytes are on the host until a wake.
     */
    size_t sleeping_bytes;
    /**
     * What the process has in its host budget, for all devices together.
     */
    size_t host_bytes;
    /**
     * The host budget now.
     */
    size_t max_host_bytes;
    /**
     * File bytes that the process has read and kept out of the page cache, for want of host memory.
     */
    size_t uncached_bytes;
    /**
     * The part of `host_bytes` that is locked page cache.
     */
    size_t locked_file_bytes;
    /**
     * Spilled bytes that have been copied to the device.
     */
    size_t paged_in_bytes;
    /**
     * Bytes that have been copied to the host to make room. A page that has not changed leaves without a copy.
     */
    size_t paged_out_bytes;
    /**
     * The batches in which pages have moved.
     */
    uint64_t page_moves;
    /**
     * How long the program's work has stood still for them.
     */
    uint64_t stalled_ns;
    /**
     * 1 if allocations that do not fit go to host memory, and otherwise 0.
     */
    uint64_t can_spill;
} vramp_stats_t;

/**
 * Saves a page before it is evicted, and sets `*saved` if it did. Otherwise the page stays.
 *
 * It runs on the thread that needs the memory, with no lock held, the page still mapped and its last use finished.
 * It may allocate and copy, but not change a region.
 */
typedef void (*vramp_page_out_t)(void *user_data, size_t offset, size_t size, bool *saved);

typedef struct vramp_region_options_t {
    /**
     * Set this to the size of the struct.
     */
    size_t struct_size;
    /**
     * The unit of eviction, rounded up to 2 MiB. Zero means 32 MiB.
     */
    size_t page_size;
    uint64_t flags;
    /**
     * Null for weights that can be loaded again.
     */
    vramp_page_out_t page_out;
    void *user_data;
} vramp_region_options_t;

/**
 * Two faults of one range that give the same signature found the same bytes there. Zero is a miss.
 */
typedef uint64_t vramp_signature_t;

/**
 * A region's state. All figures are in bytes.
 */
typedef struct vramp_region_stats_t {
    /**
     * Set this to the size of the struct before the call.
     */
    size_t struct_size;
    /**
     * The device address of offset zero. It never changes.
     */
    size_t base;
    size_t size;
    size_t page_size;
    size_t resident_bytes;
    size_t pinned_bytes;
    /**
     * Faults that end above this offset miss.
     */
    size_t watermark;
    /**
     * Pressure does not take the watermark below this offset.
     */
    size_t floor;
} vramp_region_stats_t;

/**
 * A file that the program has open: a descriptor, or a `HANDLE` on Windows. Calls that take one leave its position
 * alone, and keep nothing of it. It must stay open during the call. Pipes, sockets and terminals are refused.
 *
 * One that is open for appending is written only at its end. With `O_DIRECT`, the offset and the size must be
 * multiples of the disk's sector. A write that breaks these rules, or does not fit, fails before the file changes.
 */
typedef int64_t vramp_descriptor_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The message of this thread's latest failure, or an empty string. It lasts until this thread's next failure.
 */
const char *vramp_last_error(void);

/**
 * Makes a graph that watches `stream`, with no pass open and no memory.
 */
enum vramp_error_t vramp_graph_create(vramp_stream_t stream, uint64_t flags, struct vramp_graph_t **graph);

/**
 * Like `vramp_graph_reset`, and the handle dies. Any thread may call it.
 */
enum vramp_error_t vramp_graph_destroy(struct vramp_graph_t *graph);

/**
 * Begins a pass by opening the root scope. Until it is popped, this thread's stream-ordered allocations on the
 * watched stream go through the graph. A thread can have one pass open on each device.
 */
enum vramp_error_t vramp_graph_begin(struct vramp_graph_t *graph);

/**
 * Opens a scope inside the current one. Scopes nest 256 deep, and a name is UTF-8 of 256 bytes at most.
 */
enum vramp_error_t vramp_graph_push(struct vramp_graph_t *graph, const char *name);

/**
 * Closes the innermost scope; closing the root ends the pass. What is still live stays valid until it is freed.
 * `broke`, which may be null, receives whether this visit departed from every earlier one.
 */
enum vramp_error_t vramp_graph_pop(struct vramp_graph_t *graph, bool *broke);

/**
 * Leaves allocations to the heap, unrecorded, until `vramp_graph_resume` or the end of the pass. Pauses do not nest.
 */
enum vramp_error_t vramp_graph_pause(struct vramp_graph_t *graph);

enum vramp_error_t vramp_graph_resume(struct vramp_graph_t *graph);

/**
 * Watches another stream of the same device. The streams need not be ordered.
 */
enum vramp_error_t vramp_graph_set_stream(struct vramp_graph_t *graph, vramp_stream_t stream);

/**
 * Closes every scope, from any thread and any state. Live allocations stay valid, and the graph stays usable.
 */
enum vramp_error_t vramp_graph_abort(struct vramp_graph_t *graph);

/**
 * Aborts, forgets everything, and gives back all memory but that under live allocations, after waiting for its
 * last use. First destroy the CUDA graphs that were captured inside its scopes.
 */
enum vramp_error_t vramp_graph_reset(struct vramp_graph_t *graph);

enum vramp_error_t vramp_graph_stats(struct vramp_graph_t *graph, struct vramp_graph_stats_t *stats);

/**
 * Reserves `capacity` bytes of addresses and no memory. After each growth, `prewarm` bytes more are touched in the
 * background.
 */
enum vramp_error_t vramp_host_buffer_create(size_t capacity,
                                            size_t prewarm,
                                            struct vramp_host_buffer_t **host_buffer,
                                            void **base);

/**
 * Growth keeps the bytes there. Shrinking gives memory back, after unlocking the parts that `vramp_host_buffer_lock`
 * locked and that begin at or past `size`. Unlock any others first.
 */
enum vramp_error_t vramp_host_buffer_resize(struct vramp_host_buffer_t *host_buffer, size_t size);

/**
 * Page-locks a part for every device.
 */
enum vramp_error_t vramp_host_buffer_lock(struct vramp_host_buffer_t *host_buffer, size_t offset, size_t size);

/**
 * Unlocks the part that begins at `offset`, even if the program locked it itself. That waits for the whole device.
 */
enum vramp_error_t vramp_host_buffer_unlock(struct vramp_host_buffer_t *host_buffer, size_t offset);

/**
 * Sets `*locked` to whether the range lies within one locked part, whoever locked it.
 */
enum vramp_error_t vramp_host_buffer_is_locked(struct vramp_host_buffer_t *host_buffer,
                                               size_t offset,
                                               size_t size,
                                               bool *locked);

/**
 * Like shrinking to nothing, and the addresses go too.
 */
enum vramp_error_t vramp_host_buffer_destroy(struct vramp_host_buffer_t *host_buffer);

/**
 * There may be 1,024 listeners at most.
 */
enum vramp_error_t vramp_listener_create(vramp_on_drop_t on_drop, void *user_data, struct vramp_listener_t **listener);

/**
 * No call begins afterwards. It waits for those under way, unless it is called from a listener.
 */
enum vramp_error_t vramp_listener_destroy(struct vramp_listener_t *listener);

/**
 * Reserves `capacity` bytes of addresses and no memory. `options` may be null.
 */
enum vramp_error_t vramp_model_create(int device,
                                      size_t capacity,
                                      const struct vramp_model_options_t *options,
                                      struct vramp_model_t **model);

/**
 * Makes a model at a region's addresses, so that an engine that pages its weights can turn to streaming them.
 *
 * The region must have no pins and no page-out callback. Its pages are dropped, and until the model is destroyed its
 * faults miss and it cannot be destroyed. The model has the region's priority, both in what it may take
 * and in when it is evicted.
 */
enum vramp_error_t vramp_model_create_in_region(struct vramp_region_t *region,
                                                const struct vramp_model_options_t *options,
                                                struct vramp_model_t **model);

/**
 * Waits for the work that uses the model, then drops every weight, acquired or not, and lets go of the sources.
 */
enum vramp_error_t vramp_model_destroy(struct vramp_model_t *model);

/**
 * Adds a weight at `offset` from the model's base, or at `VRAMP_ANY_OFFSET`, and loads nothing. Either output may be
 * null. A model has 1,048,576 weights at most.
 */
enum vramp_error_t vramp_model_declare(struct vramp_model_t *model,
                                       size_t size,
                                       const struct vramp_source_t *source,
                                       uint64_t offset,
                                       vramp_weight_t *weight,
                                       vramp_address_t *address);

/**
 * Gives a weight that is not acquired another source or size, after waiting for its last use. With
 * `VRAMP_ANY_OFFSET` it moves only if it no longer fits. No other weight moves. `address` may be null.
 */
enum vramp_error_t vramp_model_redeclare(struct vramp_model_t *model,
                                         vramp_weight_t weight,
                                         size_t size,
                                         const struct vramp_source_t *source,
                                         uint64_t offset,
                                         vramp_address_t *address);

/**
 * Removes a weight that is not acquired, after waiting for its last use. A later weight may get its number and its
 * addresses.
 */
enum vramp_error_t vramp_model_undeclare(struct vramp_model_t *model, vramp_weight_t weight);

/**
 * Copies `size` bytes, from `offset` in a weight, out of its source and into host memory. It uses no device memory.
 */
enum vramp_error_t vramp_model_read(struct vramp_model_t *model,
                                    vramp_weight_t weight,
                                    size_t offset,
                                    size_t size,
                                    void *to);

/**
 * Declares the steps of a pass. `weights` lists them one after another, and `step_sizes` says how many weights each
 * has; null means one each. With no steps, the order is learned from the acquires, which is the default.
 */
enum vramp_error_t vramp_model_set_order(struct vramp_model_t *model,
                                         const vramp_weight_t *weights,
                                         const size_t *step_sizes,
                                         size_t step_count);

/**
 * Changes the budget, and plans for it at once. Zero removes it. One that is too small is refused with
 * `VRAMP_ERROR_OUT_OF_MEMORY`, and the message gives the smallest that would work.
 */
enum vramp_error_t vramp_model_set_budget(struct vramp_model_t *model, size_t budget);

/**
 * Says whether the model would fit and how fast it would run, and loads nothing. `compute_seconds` is for a pass with
 * every weight resident. For each input, zero stands for what the model would get or has measured.
 */
enum vramp_error_t vramp_model_estimate(struct vramp_model_t *model,
                                        size_t budget,
                                        double compute_seconds,
                                        double link_bytes_per_second,
                                        struct vramp_estimate_t *estimate);

/**
 * Loads about `most_bytes` of the weights that will stay resident, taking memory from idle models, and waits for
 * them. `remaining`, which may be null, receives how much is left. Without this call, the first pass loads them.
 */
enum vramp_error_t vramp_model_load(struct vramp_model_t *model, size_t most_bytes, size_t *remaining);

/**
 * One step: the weights hold their bytes for the work queued on `stream` from now until they are released. Outside
 * that, an address may show another weight. Acquires nest. During a capture it succeeds only for weights that are
 * acquired already; keep those for as long as the CUDA graph lives. A default stream is that of the model's device.
 */
enum vramp_error_t vramp_model_acquire(struct vramp_model_t *model,
                                       const vramp_weight_t *weights,
                                       size_t count,
                                       vramp_stream_t stream);

/**
 * Stops streaming a weight of which each use reads only this `share`, above 0 and up to 1. It is then resident as a
 * whole or not at all, and weights with larger shares get spare memory first. A share of 1 is for a weight that there
 * is no room for, which is never resident. Its source must be a copy. A share of zero makes it stream again, and so
 * does `vramp_model_acquire`.
 */
enum vramp_error_t vramp_model_set_share(struct vramp_model_t *model, vramp_weight_t weight, double share);

/**
 * Like `vramp_model_acquire` for one weight, and gives the address at which kernels read it until its release. If the
 * weight has a share and is not resident, that is vramp's copy on the host, which they read across the link.
 */
enum vramp_error_t vramp_model_acquire_in_place(struct vramp_model_t *model,
                                                vramp_weight_t weight,
                                                vramp_stream_t stream,
                                                vramp_address_t *address);

/**
 * Asks to use a resident weight without acquiring it, for callers to whom two calls for each use are too slow. `words`
 * receives the address of two words that last as long as the weight. For each use, add 1 to the first, and then read
 * the second. If that is 1, queue work on any stream that reads the weight at its address. If it is 0, acquire as
 * usual, and ask again some time. Either way, then take 1 from the first. Keep the compiler from reordering those
 * steps, and count atomically if threads share the weight. A lease is granted only while nothing streams, and ends
 * whenever vramp wants the memory or a capture begins.
 */
enum vramp_error_t vramp_model_lease(struct vramp_model_t *model, vramp_weight_t weight, uint32_t **words);

/**
 * Gives how many of a weight's bytes are resident now.
 */
enum vramp_error_t vramp_model_resident_bytes(struct vramp_model_t *model, vramp_weight_t weight, size_t *bytes);

/**
 * Undoes one acquire of each weight. The work on them need only be queued, on `stream`.
 */
enum vramp_error_t vramp_model_release(struct vramp_model_t *model,
                                       const vramp_weight_t *weights,
                                       size_t count,
                                       vramp_stream_t stream);

enum vramp_error_t vramp_model_stats(struct vramp_model_t *model, struct vramp_model_stats_t *stats);

/**
 * Gives it a name for out-of-memory messages and traces: UTF-8, of 256 bytes at most. Do so before its first use.
 */
enum vramp_error_t vramp_model_set_name(struct vramp_model_t *model, const char *name);

/**
 * Decides which pages stay on the device and how the rest share a ring, for an engine that does its own allocation
 * and copying. It needs no GPU and no driver.
 *
 * Each of `pages` receives `VRAMP_PLAN_RESIDENT`, `VRAMP_PLAN_UNUSED`, or the page of the ring that it is copied to before
 * each use. No step needs one page of the ring twice. `pages` may be null, for the estimate alone. A budget that is too
 * small gives `VRAMP_ERROR_OUT_OF_MEMORY`, and the message has the smallest that would work.
 */
enum vramp_error_t vramp_plan(const struct vramp_problem_t *problem,
                              int64_t *pages,
                              size_t page_count,
                              struct vramp_estimate_t *estimate);

/**
 * The library's version, such as "0.2.0".
 */
const char *vramp_version(void);

/**
 * Reads a size as people type it, such as "6G" or "512 MiB". All units are binary. It needs no GPU.
 */
enum vramp_error_t vramp_parse_size(const char *size, size_t *bytes);

/**
 * Checks that vramp is attached, and changes the settings given. `settings` may be null.
 *
 * If one is refused, none changes. A size for a device that the process lacks is refused once CUDA has started, and
 * until then is told on standard error when it does.
 *
 * It may be repeated, and does not start CUDA. On Linux, loading the library has attached it already. On Windows the
 * first call to any function does, so make this one before the program allocates.
 */
enum vramp_error_t vramp_init(const struct vramp_settings_t *settings);

/**
 * Reads a device's figures. It never starts a device that the program has not used.
 */
enum vramp_error_t vramp_stats(int device, struct vramp_stats_t *stats);

/**
 * Returns all idle memory to the driver, on every device, after waiting for the frees that are still queued.
 */
enum vramp_error_t vramp_trim(void);

/**
 * Gives all of vramp's device memory back, on every device. Queue no work from now until `vramp_wake`.
 *
 * Weights that can be loaded again are dropped, and the rest is kept on the host. Meanwhile frees work, and whatever
 * needs memory fails. After a failure, some devices may be asleep; call it again, or wake them.
 */
enum vramp_error_t vramp_sleep(void);

/**
 * Restores the memory at the same addresses. A device that has no room stays asleep, and the call can be repeated.
 */
enum vramp_error_t vramp_wake(void);

/**
 * Reserves `size` bytes of addresses and no memory. The new region has the highest priority. `options` may be null.
 */
enum vramp_error_t vramp_region_create(int device,
                                       size_t size,
                                       const struct vramp_region_options_t *options,
                                       struct vramp_region_t **region);

/**
 * Waits for the work that uses the region, then drops every page, pinned or not, with no callback.
 */
enum vramp_error_t vramp_region_destroy(struct vramp_region_t *region);

/**
 * Backs and pins a range, evicting lower priorities if it must. Upload the weight unless the signature equals the
 * one from its last upload. `VRAMP_MISS` is not an error: nothing is pinned, so use a temporary buffer.
 */
enum vramp_error_t vramp_region_fault(struct vramp_region_t *region,
                                      size_t offset,
                                      size_t size,
                                      vramp_signature_t *signature);

/**
 * Drops the pin of one fault of exactly this range. Its work need only be queued, on the `stream_count` streams
 * given. With none given, eviction waits for all the work queued on the device so far. If one is capturing, or
 * none is given while any capture is open, the pages stay resident for its CUDA graph until `vramp_region_evict`
 * takes them.
 */
enum vramp_error_t vramp_region_unpin(struct vramp_region_t *region,
                                      size_t offset,
                                      size_t size,
                                      const vramp_stream_t *streams,
                                      size_t stream_count);

/**
 * Changes the signature of a range and of those that share its pages, as after an upload that failed half-way.
 */
enum vramp_error_t vramp_region_invalidate(struct vramp_region_t *region, size_t offset, size_t size);

/**
 * Makes the region the last to be evicted, and lifts its watermark. Call it when a model's turn comes.
 */
enum vramp_error_t vramp_region_prioritize(struct vramp_region_t *region);

/**
 * Makes the region the first to be evicted.
 */
enum vramp_error_t vramp_region_deprioritize(struct vramp_region_t *region);

/**
 * Sets the offset above which faults miss, rounded up to a page, and evicts the unpinned pages above it.
 */
enum vramp_error_t vramp_region_set_watermark(struct vramp_region_t *region, size_t offset);

/**
 * Sets the offset below which pressure evicts nothing, rounded up to a page.
 */
enum vramp_error_t vramp_region_set_floor(struct vramp_region_t *region, size_t offset);

/**
 * Evicts at least `bytes` from the region's top, as far as pins and the floor allow. `evicted` may be null.
 */
enum vramp_error_t vramp_region_evict(struct vramp_region_t *region, size_t bytes, size_t *evicted);

enum vramp_error_t vramp_region_stats(struct vramp_region_t *region, struct vramp_region_stats_t *stats);

/**
 * Writes the `VRAMP_PAGE_` flags of each of the region's first `count` pages. Entries past its end are left alone.
 */
enum vramp_error_t vramp_region_pages(struct vramp_region_t *region, uint8_t *flags, size_t count);

/**
 * Gives it a name for out-of-memory messages and traces: UTF-8, of 256 bytes at most. Do so before its first use.
 */
enum vramp_error_t vramp_region_set_name(struct vramp_region_t *region, const char *name);

/**
 * Reserves `capacity` bytes of addresses and no memory. `base` receives their start, which never changes.
 */
enum vramp_error_t vramp_scratch_create(int device,
                                        size_t capacity,
                                        struct vramp_scratch_t **scratch,
                                        vramp_address_t *base);

/**
 * Backs at least the first `size` bytes, evicting weights if it must. `backed`, which may be null, receives how many.
 */
enum vramp_error_t vramp_scratch_grow(struct vramp_scratch_t *scratch, size_t size, size_t *backed);

/**
 * Waits for the work queued on the device so far, then gives the memory back.
 */
enum vramp_error_t vramp_scratch_destroy(struct vramp_scratch_t *scratch);

/**
 * Queues a copy from host memory on a stream that is not being captured.
 *
 * Pageable memory has been read when it returns, which may wait for the stream's earlier work. Memory that the
 * program has page-locked is read when the stream reaches the copy, and must not change until then.
 */
enum vramp_error_t vramp_upload(vramp_address_t to, const void *from, size_t size, vramp_stream_t stream);

/**
 * Copies to host memory after the stream's earlier work, and returns when the bytes have arrived.
 */
enum vramp_error_t vramp_download(void *to, vramp_address_t from, size_t size, vramp_stream_t stream);

/**
 * Copies to a file after the stream's earlier work, and returns when the bytes are written, though not flushed to
 * storage. The file is created if it is missing, and its other bytes are left alone.
 */
enum vramp_error_t vramp_download_to_file(const char *path,
                                          uint64_t offset,
                                          vramp_address_t from,
                                          size_t size,
                                          vramp_stream_t stream);

/**
 * Sets `*equal` to whether the device holds the bytes at `host` after the stream's earlier work, which it waits for.
 */
enum vramp_error_t vramp_compare(vramp_address_t address,
                                 const void *host,
                                 size_t size,
                                 vramp_stream_t stream,
                                 bool *equal);

/**
 * Fills host memory from a file, with several threads. A file that ends too soon is an error.
 */
enum vramp_error_t vramp_descriptor_read(vramp_descriptor_t descriptor, uint64_t offset, size_t size, void *to);

/**
 * Writes host memory to a file, at an offset.
 */
enum vramp_error_t vramp_descriptor_write(vramp_descriptor_t descriptor,
                                          uint64_t offset,
                                          size_t size,
                                          const void *from);

/**
 * Like `vramp_file_upload`, but always through vramp's ring of page-locked slots, so the file has been read on return.
 */
enum vramp_error_t vramp_descriptor_upload(vramp_descriptor_t descriptor,
                                           uint64_t offset,
                                           size_t size,
                                           vramp_address_t to,
                                           vramp_stream_t stream);

/**
 * Like `vramp_download_to_file`.
 */
enum vramp_error_t vramp_descriptor_download(vramp_descriptor_t descriptor,
                                             uint64_t offset,
                                             size_t size,
                                             vramp_address_t from,
                                             vramp_stream_t stream);

/**
 * Frees the ring of page-locked slots, which waits for the whole device. They come back on demand. During a capture
 * it does nothing.
 */
enum vramp_error_t vramp_release_staging(void);

/**
 * Opens a regular file, and reads none of it. `size`, which may be null, receives its length.
 */
enum vramp_error_t vramp_file_open(const char *path, struct vramp_file_t **file, uint64_t *size);

/**
 * Queues a copy of a range of the file on a stream that is not being captured.
 *
 * It returns when the range is in host memory and the copy is queued. Where the range cannot be page-locked, that
 * may wait for the stream's earlier work. After a failure, any part of the destination may have been written.
 */
enum vramp_error_t vramp_file_upload(struct vramp_file_t *file,
                                     uint64_t offset,
                                     size_t size,
                                     vramp_address_t to,
                                     vramp_stream_t stream);

/**
 * Fails if the file has been cut short, changed, replaced or deleted since it was opened. Each upload checks that
 * too, but a queued copy reads the file later: call this once the copies are done to cover that time.
 */
enum vramp_error_t vramp_file_verify(struct vramp_file_t *file);

/**
 * Closes the file. Queued copies are unharmed. If pages of it are locked and nothing else has it open, this waits for
 * all the work on the device; during a capture, the call that ends the capture does.
 */
enum vramp_error_t vramp_file_close(struct vramp_file_t *file);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* VRAMP_H */
