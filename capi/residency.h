/* The C interface of residency. docs/c.md says how to build and use it.
 *
 * Any thread may make any call. Every call but rsd_error returns RSD_OK or an error's code, and
 * sets its results only if it succeeds. Sizes and offsets count bytes. */
#ifndef RESIDENCY_H
#define RESIDENCY_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
	RSD_OK = 0,
	RSD_INVALID = 1,       /* a bad argument that no other code names */
	RSD_CLOSED = 2,        /* a handle that has ended, or never was one */
	RSD_RANGE = 3,         /* bytes outside their buffer */
	RSD_OVERLAP = 4,       /* bytes that are in another buffer, or accesses that cannot be served together */
	RSD_OUT_OF_MEMORY = 5, /* a request that does not fit */
	RSD_BUSY = 6,          /* RSD_TRY met a lease that conflicts */
	RSD_READ_ONLY = 7,     /* a write to a buffer with RSD_CONST */
	RSD_LOST = 8,          /* a read of bytes that have no valid copy */
	RSD_FILE = 9,          /* a file failed */
	RSD_DEVICE = 10,       /* a driver is missing, or has failed */
	RSD_CANCELLED = 11,    /* an rsd_cancel ended the wait */
	RSD_FORKED = 12,       /* the process is a fork of the one that loaded the library */
	RSD_INTERNAL = 13      /* a bug in the library */
};

/* The message of this thread's last failure. It is good until the thread's next call. */
const char *rsd_error(void);

/* A handle is never zero and never used twice. Closing a tracker ends all that came from it. */
typedef uint64_t rsd_tracker, rsd_memory, rsd_buffer, rsd_lease, rsd_sequence, rsd_cancel;

/* Calls that can wait for a lease take an rsd_cancel, apart from rsd_step_begin. Zero waits for as long
 * as it takes. Firing one ends its handle, and gives RSD_CANCELLED from the calls that wait with it and
 * from all later ones. Fire each in the end, to free it. */
int rsd_cancel_new(rsd_cancel *cancel);
int rsd_cancel_fire(rsd_cancel cancel);

/* Trackers and memories. A budget of zero takes the default. */

/* spill_dir may be NULL. Otherwise what rsd_allocate has beyond the host's budget goes there. */
int rsd_open(int64_t host_budget, const char *spill_dir, rsd_tracker *tracker);
/* Waits for leases, writes every buffer back and frees the devices. If a wait is cancelled or a
 * write-back fails, the tracker stays open. After RSD_LOST it has ended, with some bytes unsaved. */
int rsd_close(rsd_tracker tracker, rsd_cancel cancel);

int rsd_host(rsd_tracker tracker, rsd_memory *memory);
/* A simulated device, whose addresses are in host memory. Its default budget is 1 GiB. */
int rsd_attach_sim(rsd_tracker tracker, int64_t budget, rsd_memory *memory);
/* context is a CUcontext, or NULL for the primary context of device number index, which is the one
 * that CUDA's runtime uses. stream becomes the device's stream; NULL is the legacy default one.
 * Both must live until the tracker is closed. */
int rsd_attach_cuda(rsd_tracker tracker, int index, void *context, void *stream, int64_t budget, rsd_memory *memory);

/* Lowering a budget evicts, and waits for leases. */
int rsd_set_budget(rsd_memory memory, int64_t budget, rsd_cancel cancel);

typedef struct {
	int64_t budget;
	int64_t used; /* by the bytes of buffers and by staging */
	int64_t peak; /* the most ever taken from the driver or the system */
	int64_t uploaded, downloaded;
	int64_t hits, misses, evictions;
	int64_t prefetches_used, prefetches_wasted;
} rsd_stats;

int rsd_get_stats(rsd_memory memory, rsd_stats *stats);

/* Buffers. A label names one in errors, and may be NULL. */

enum { RSD_CONST = 1 /* refuse writes */ };

/* Until the buffer has ended, keep data allocated and touch it only under a lease on the host. */
int rsd_register(rsd_tracker tracker, void *data, int64_t size, int flags, const char *label, rsd_buffer *buffer);
int rsd_register_file(rsd_tracker tracker, const char *path, int64_t offset, int64_t size, int flags, const char *label, rsd_buffer *buffer);
/* Zeros, which take memory only where they are used. */
int rsd_allocate(rsd_tracker tracker, int64_t size, const char *label, rsd_buffer *buffer);
/* Brings the latest contents to the buffer's memory or file. It waits for leases that write. */
int rsd_flush(rsd_buffer buffer, rsd_cancel cancel);
/* Waits for the buffer's leases, flushes it and ends it. Errors are as for rsd_close. */
int rsd_unregister(rsd_buffer buffer, rsd_cancel cancel);

/* Leases. A stream is a CUstream of the device's context, or NULL for the device's stream. It must
 * live until the lease has ended. Other memories ignore it, and their calls wait for the bytes. */

enum {
	RSD_READ = 1,
	RSD_WRITE = 2, /* without RSD_READ nothing is fetched, and you fill the whole range */
	RSD_TRY = 4    /* fail rather than wait for another lease */
};

typedef struct {
	rsd_buffer buffer;
	int64_t offset, size;
	int flags;
} rsd_access;

/* Leases all of count accesses or none, and gives the address of each. Work that you then queue
 * on stream finds the bytes there. Do not acquire while you hold a lease. */
int rsd_acquire(rsd_memory memory, const rsd_access *accesses, int count, void *stream, rsd_cancel cancel, uint64_t *addresses, rsd_lease *lease);
/* Lets another stream use the lease too. */
int rsd_add_stream(rsd_lease lease, void *stream);
/* Ends the lease after the work that its streams have by now. It does not wait for that work. */
int rsd_release(rsd_lease lease);
/* Waits for that work, and ends the lease. What it could write is lost until it is written again. */
int rsd_abort(rsd_lease lease);
/* Starts a copy ahead of need. It gives RSD_OUT_OF_MEMORY or RSD_BUSY rather than wait. */
int rsd_prefetch(rsd_memory memory, const rsd_access *access);

/* A sequence leases read-only weights to one step of a computation at a time. It learns the order
 * of the steps, and prefetches for the next ones. It ends with its tracker. rsd_close ends a step that
 * is under way, so call that only when no thread uses a step's addresses. */

enum {
	RSD_COMPRESS = 1, /* the weight is bfloat16, and may be kept coded */
	RSD_CHOSEN = 2    /* the data decides whether it is used, so its uses predict nothing */
};

typedef struct {
	void *data;       /* the bytes, which must not change; or NULL, */
	const char *path; /* for those in this file */
	int64_t offset;   /* from this offset on */
	int64_t size;
	int64_t piece; /* the size of the pieces in which it is used, or zero if it is used whole */
	const char *label;
	int flags;
	int copied; /* set by the call if the sequence has a copy, and data may be freed */
} rsd_weight;

typedef struct {
	int64_t weight; /* an index into the sequence's weights */
	int64_t offset, size;
	uint64_t address; /* set by rsd_step_begin */
} rsd_use;

/* List the weights in their likely order. At most ahead of them, up to 32, are copied before their
 * uses begin; those that are in place do not count. After an error, some of the weights' data may stay
 * registered until the tracker is closed. */
int rsd_sequence_open(rsd_memory memory, rsd_weight *weights, int count, int ahead, rsd_cancel cancel, rsd_sequence *sequence);
/* Like rsd_acquire. It first ends the previous step, if that has not ended. */
int rsd_step_begin(rsd_sequence sequence, rsd_use *uses, int count, void *stream);
/* Like rsd_release. With no step under way it does nothing. */
int rsd_step_end(rsd_sequence sequence);
/* Starts fetching for uses that the sequence cannot predict, as far as there is room. */
int rsd_step_expect(rsd_sequence sequence, const rsd_use *uses, int count);

#ifdef __cplusplus
}
#endif
#endif
