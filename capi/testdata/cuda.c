// The CUDA path, on the caller's context and streams. The stand-in driver's memory is the host's.

#include "check.h"

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxRelease_v2(int);
int cuCtxPushCurrent_v2(void *), cuStreamCreate(void **, unsigned), cuStreamDestroy_v2(void *);
int standin_violations(void), standin_live(void);

enum { WEIGHTS = 8, SIZE = 2 << 20 };

static void run(void *context, void *own, void *other) {
	static char bytes[WEIGHTS][SIZE];
	rsd_tracker tracker;
	rsd_memory device;
	OK(rsd_open(0, NULL, &tracker));
	FAILS(rsd_attach_cuda(tracker, 99, NULL, own, 0, &device), RSD_INVALID, "no CUDA device 99");
	OK(rsd_attach_cuda(tracker, 0, context, own, WEIGHTS / 2 * SIZE, &device));

	rsd_weight weights[WEIGHTS];
	for (int i = 0; i < WEIGHTS; i++) weights[i] = (rsd_weight){.data = memset(bytes[i], i, SIZE), .size = SIZE};
	rsd_sequence sequence;
	OK(rsd_sequence_open(device, weights, WEIGHTS, 2, 0, &sequence));
	for (int i = 0; i < 3 * WEIGHTS; i++) {
		rsd_use use = {.weight = i % WEIGHTS, .size = SIZE};
		OK(rsd_step_begin(sequence, &use, 1, i % 2 ? other : NULL));
		MUST(memcmp((void *)(uintptr_t)use.address, bytes[i % WEIGHTS], SIZE) == 0);
		OK(rsd_step_end(sequence));
	}

	char text[8] = "before";
	rsd_access access = {.size = sizeof text, .flags = RSD_READ | RSD_WRITE};
	uint64_t address;
	rsd_lease lease;
	rsd_stats stats;
	OK(rsd_register(tracker, text, sizeof text, 0, NULL, &access.buffer));
	OK(rsd_acquire(device, &access, 1, own, 0, &address, &lease));
	OK(rsd_add_stream(lease, other));
	strcpy((char *)(uintptr_t)address, "after");
	OK(rsd_release(lease));
	OK(rsd_get_stats(device, &stats));
	MUST(stats.peak <= stats.budget && stats.evictions > 0 && stats.prefetches_used > 0);
	OK(rsd_close(tracker, 0));
	MUST(strcmp(text, "after") == 0);
}

int main(void) {
	void *context, *own, *other;
	MUST(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent_v2(context));
	MUST(!cuStreamCreate(&own, 1) && !cuStreamCreate(&other, 1));
	run(context, own, other);
	run(NULL, own, other);
	MUST(!cuStreamDestroy_v2(own) && !cuStreamDestroy_v2(other) && !cuDevicePrimaryCtxRelease_v2(0));
	MUST(standin_violations() == 0 && standin_live() == 0);
	puts("ok");
	return 0;
}
