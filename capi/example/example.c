// Doubles 4 MiB of numbers, a tile at a time, on a device with a budget of 1 MiB. The device is
// simulated, so its addresses are the host's and a plain loop stands for the kernel.

#include <stdio.h>
#include <stdlib.h>

#include "residency.h"

enum { COUNT = 1 << 20, TILE = 1 << 16 };

static void check(int code) {
	if (code != RSD_OK) {
		fprintf(stderr, "%s\n", rsd_error());
		exit(1);
	}
}

int main(void) {
	static float xs[COUNT];
	for (int i = 0; i < COUNT; i++) xs[i] = (float)i;

	rsd_tracker tracker;
	rsd_memory device;
	rsd_buffer buffer;
	check(rsd_open(0, NULL, &tracker));
	check(rsd_attach_sim(tracker, 1 << 20, &device)); // or rsd_attach_cuda
	check(rsd_register(tracker, xs, sizeof xs, 0, "numbers", &buffer));

	for (int first = 0; first < COUNT; first += TILE) {
		rsd_access tile = {buffer, first * sizeof(float), TILE * sizeof(float), RSD_READ | RSD_WRITE};
		uint64_t address;
		rsd_lease lease;
		check(rsd_acquire(device, &tile, 1, NULL, 0, &address, &lease));
		for (int i = 0; i < TILE; i++) ((float *)(uintptr_t)address)[i] *= 2;
		check(rsd_release(lease));
	}

	rsd_stats stats;
	check(rsd_get_stats(device, &stats));
	check(rsd_close(tracker, 0)); // brings xs back
	printf("%.0f %.0f, uploaded %lld MiB\n", xs[1], xs[COUNT - 1], (long long)stats.uploaded >> 20);
	return 0;
}
