// This is both OpenCL C and CUDA C. After a change, run go generate to make dock.ptx from it.
// dock.go describes the arguments, and has the same in Go.

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define ITEM (blockIdx.x * blockDim.x + threadIdx.x)
typedef long long int64;
#else
#define KERNEL kernel void
#define GLOBAL global
#define ITEM get_global_id(0)
typedef long int64;
#endif

// Each work item copies one word, of 1, 4 or 16 bytes.
KERNEL residency_rows(GLOBAL char *mem, GLOBAL char *dock, int64 origin, int count, int width, int word, int gathers) {
	int at = ITEM * word, row = at / width;
	if (row >= count)
		return;
	GLOBAL char *placed = mem + origin + ((GLOBAL int *)dock)[row] * (int64)width + (at - row * width);
	GLOBAL char *packed = dock + ((4 * count + 15) & ~15) + at;
	GLOBAL char *to = gathers ? packed : placed, *from = gathers ? placed : packed;
	if (word == 16)
		*(GLOBAL int4 *)to = *(GLOBAL int4 *)from;
	else if (word == 4)
		*(GLOBAL int *)to = *(GLOBAL int *)from;
	else
		*to = *from;
}
