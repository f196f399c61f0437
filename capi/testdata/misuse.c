// Bad input, cancelling, threads and fork, on a simulated device.

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { THREADS = 4, ROUNDS = 200 };

static rsd_tracker tracker;
static rsd_memory device;
static rsd_buffer buffer;
static int64_t counters[512];

static int acquire(rsd_access access, rsd_cancel cancel, rsd_lease *lease) {
	uint64_t address;
	return rsd_acquire(device, &access, 1, NULL, cancel, &address, lease);
}

static void bad_input(void) {
	rsd_buffer other;
	rsd_lease lease;
	uint64_t address;
	FAILS(rsd_open(-1, NULL, &other), RSD_INVALID, "host budget");
	FAILS(rsd_open(0, NULL, NULL), RSD_INVALID, "NULL");
	FAILS(rsd_attach_sim(tracker, -1, &other), RSD_INVALID, "budget");
	FAILS(rsd_flush(0, 0), RSD_CLOSED, "rsd_buffer 0");
	FAILS(rsd_flush(device, 0), RSD_INVALID, "is an rsd_memory");
	FAILS(rsd_get_stats(device, NULL), RSD_INVALID, "NULL");
	FAILS(rsd_register(tracker, NULL, 8, 0, NULL, &other), RSD_INVALID, "NULL");
	FAILS(rsd_register(tracker, counters, -8, 0, NULL, &other), RSD_INVALID, "-8");
	FAILS(rsd_register(tracker, counters, 8, 64, NULL, &other), RSD_INVALID, "flags");
	FAILS(rsd_register(tracker, counters, 8, 0, NULL, &other), RSD_OVERLAP, "");
	FAILS(rsd_register_file(tracker, "missing", 0, 8, 0, NULL, &other), RSD_FILE, "missing");
	FAILS(rsd_acquire(device, NULL, 1, NULL, 0, &address, &lease), RSD_INVALID, "NULL");
	FAILS(rsd_prefetch(device, NULL), RSD_INVALID, "NULL");
	FAILS(acquire((rsd_access){buffer, 0, 8, 0}, 0, &lease), RSD_INVALID, "neither");
	FAILS(acquire((rsd_access){buffer, 8, INT64_MAX, RSD_READ}, 0, &lease), RSD_RANGE, "counters");

	OK(rsd_allocate(tracker, 1 << 21, NULL, &other));
	FAILS(acquire((rsd_access){other, 0, 1 << 21, RSD_READ}, 0, &lease), RSD_OUT_OF_MEMORY, "");
	OK(acquire((rsd_access){other, 0, 8, RSD_WRITE}, 0, &lease));
	OK(rsd_abort(lease));
	FAILS(rsd_release(lease), RSD_CLOSED, "rsd_lease");
	FAILS(acquire((rsd_access){other, 0, 8, RSD_READ}, 0, &lease), RSD_LOST, "");
	OK(rsd_unregister(other, 0));

	rsd_weight empty[3] = {{.data = counters}, {.data = counters}, {.data = counters}};
	OK(rsd_sequence_open(device, empty, 3, INT32_MAX, 0, &other)); // their cycle never fills a window
	for (int i = 0; i < 9; i++) OK(rsd_step_begin(other, &(rsd_use){.weight = i % 3}, 1, NULL));

	static char bytes[64];
	rsd_weight weight = {.data = bytes, .size = sizeof bytes, .label = "w"};
	rsd_sequence sequence;
	OK(rsd_sequence_open(device, &weight, 1, 4, 0, &sequence));
	FAILS(rsd_step_begin(sequence, &(rsd_use){.weight = 1}, 1, NULL), RSD_RANGE, "weight 1");
	FAILS(rsd_step_expect(sequence, &(rsd_use){.offset = 1, .size = 64}, 1), RSD_RANGE, "\"w\"");
	OK(rsd_step_begin(sequence, &(rsd_use){.size = 64}, 1, NULL)); // left for rsd_close to end
}

static void *wait_in_vain(void *cancel) {
	rsd_lease lease;
	FAILS(acquire((rsd_access){buffer, 0, 8, RSD_READ}, *(rsd_cancel *)cancel, &lease), RSD_CANCELLED, "");
	return NULL;
}

static void cancelling(void) {
	rsd_lease writer, lease;
	rsd_cancel cancel;
	pthread_t thread;
	OK(acquire((rsd_access){buffer, 0, 8, RSD_READ | RSD_WRITE}, 0, &writer));
	FAILS(acquire((rsd_access){buffer, 0, 8, RSD_READ | RSD_TRY}, 0, &lease), RSD_BUSY, "");
	OK(rsd_cancel_new(&cancel));
	MUST(pthread_create(&thread, NULL, wait_in_vain, &cancel) == 0);
	usleep(20000); // the result is the same whether or not it has begun to wait
	OK(rsd_cancel_fire(cancel));
	MUST(pthread_join(thread, NULL) == 0);
	FAILS(rsd_close(tracker, cancel), RSD_CANCELLED, "");
	OK(rsd_release(writer));
}

static void *count(void *unused) {
	for (int i = 0; i < ROUNDS; i++) {
		rsd_access access = {buffer, 0, 8, RSD_READ | RSD_WRITE};
		uint64_t address;
		rsd_lease lease;
		OK(rsd_acquire(device, &access, 1, NULL, 0, &address, &lease));
		++*(int64_t *)(uintptr_t)address;
		OK(rsd_release(lease));
	}
	return unused;
}

static void threads(void) {
	pthread_t all[THREADS];
	for (int i = 0; i < THREADS; i++) MUST(pthread_create(&all[i], NULL, count, NULL) == 0);
	for (int i = 0; i < THREADS; i++) MUST(pthread_join(all[i], NULL) == 0);
	OK(rsd_flush(buffer, 0));
	MUST(counters[0] == THREADS * ROUNDS);
}

static void forking(void) {
	int status;
	pid_t child = fork();
	if (child == 0) {
		FAILS(rsd_flush(buffer, 0), RSD_FORKED, "forked");
		_exit(0);
	}
	MUST(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
	OK(rsd_open(0, NULL, &tracker));
	OK(rsd_attach_sim(tracker, 1 << 20, &device));
	OK(rsd_register(tracker, counters, sizeof counters, 0, "counters", &buffer));
	cancelling();
	bad_input();
	threads();
	forking();
	OK(rsd_close(tracker, 0));
	FAILS(rsd_flush(buffer, 0), RSD_CLOSED, "rsd_buffer");
	puts("ok");
	return 0;
}
