//go:build cgo && unix

// The entries of residency.h. They are in C because a forked child has none of Go's threads, and
// would hang as soon as it entered Go.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"

// This is no _Thread_local array, since Go puts all such storage of a library in the loader's small
// static block, and dlopen would fail.
static pthread_key_t message;
static int forked;

static void note_fork(void) { forked = 1; }

__attribute__((constructor)) static void start(void) {
	pthread_key_create(&message, free);
	pthread_atfork(NULL, NULL, note_fork);
}

const char *rsd_error(void) {
	const char *text = pthread_getspecific(message);
	return text ? text : "";
}

int residency_fail(int code, const char *text) {
	free(pthread_getspecific(message));
	pthread_setspecific(message, strdup(text));
	return code;
}

#define GO(call) return forked ? residency_fail(RSD_FORKED, "residency cannot be used in a forked child; start the process anew") : call

int rsd_cancel_new(rsd_cancel *c) { GO(goCancelNew(c)); }
int rsd_cancel_fire(rsd_cancel c) { GO(goCancelFire(c)); }

int rsd_open(int64_t budget, const char *dir, rsd_tracker *t) { GO(goOpen(budget, (char *)dir, t)); }
int rsd_close(rsd_tracker t, rsd_cancel c) { GO(goClose(t, c)); }
int rsd_host(rsd_tracker t, rsd_memory *m) { GO(goHost(t, m)); }
int rsd_attach_sim(rsd_tracker t, int64_t budget, rsd_memory *m) { GO(goAttachSim(t, budget, m)); }
int rsd_attach_cuda(rsd_tracker t, int index, void *context, void *stream, int64_t budget, rsd_memory *m) {
	GO(goAttachCUDA(t, index, (uintptr_t)context, (uintptr_t)stream, budget, m));
}
int rsd_set_budget(rsd_memory m, int64_t budget, rsd_cancel c) { GO(goSetBudget(m, budget, c)); }
int rsd_get_stats(rsd_memory m, rsd_stats *stats) { GO(goGetStats(m, stats)); }

int rsd_register(rsd_tracker t, void *data, int64_t size, int flags, const char *label, rsd_buffer *b) {
	GO(goRegister(t, data, size, flags, (char *)label, b));
}
int rsd_register_file(rsd_tracker t, const char *path, int64_t offset, int64_t size, int flags, const char *label, rsd_buffer *b) {
	GO(goRegisterFile(t, (char *)path, offset, size, flags, (char *)label, b));
}
int rsd_allocate(rsd_tracker t, int64_t size, const char *label, rsd_buffer *b) { GO(goAllocate(t, size, (char *)label, b)); }
int rsd_flush(rsd_buffer b, rsd_cancel c) { GO(goFlush(b, c)); }
int rsd_unregister(rsd_buffer b, rsd_cancel c) { GO(goUnregister(b, c)); }

int rsd_acquire(rsd_memory m, const rsd_access *accesses, int count, void *stream, rsd_cancel c, uint64_t *addresses, rsd_lease *l) {
	GO(goAcquire(m, (rsd_access *)accesses, count, (uintptr_t)stream, c, addresses, l));
}
int rsd_add_stream(rsd_lease l, void *stream) { GO(goAddStream(l, (uintptr_t)stream)); }
int rsd_release(rsd_lease l) { GO(goRelease(l)); }
int rsd_abort(rsd_lease l) { GO(goAbort(l)); }
int rsd_prefetch(rsd_memory m, const rsd_access *access) { GO(goPrefetch(m, (rsd_access *)access)); }

int rsd_sequence_open(rsd_memory m, rsd_weight *weights, int count, int ahead, rsd_cancel c, rsd_sequence *s) {
	GO(goSequenceOpen(m, weights, count, ahead, c, s));
}
int rsd_step_begin(rsd_sequence s, rsd_use *uses, int count, void *stream) { GO(goStepBegin(s, uses, count, (uintptr_t)stream)); }
int rsd_step_end(rsd_sequence s) { GO(goStepEnd(s)); }
int rsd_step_expect(rsd_sequence s, const rsd_use *uses, int count) { GO(goStepExpect(s, (rsd_use *)uses, count)); }
