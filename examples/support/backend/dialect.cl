// These macros make a kernel both OpenCL C and CUDA C. X and Y are a work item's
// place in the grid, and WIDTH is the number of items in its group along X.
#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define FUNCTION __device__
#define GLOBAL
#define SHARED __shared__
#define INT64 long long
#define X ((int)(blockIdx.x*blockDim.x + threadIdx.x))
#define Y ((int)(blockIdx.y*blockDim.y + threadIdx.y))
#define WIDTH ((int)blockDim.x)
#define BARRIER __syncthreads()
#define FLOAT_OF(bits) __uint_as_float(bits)
#define HALF_AT(p, i) half_at(p, i)
__device__ float half_at(const unsigned short *p, int i) {
	float f;
	asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(p[i]));
	return f;
}
#else
#define KERNEL kernel void
#define FUNCTION
#define GLOBAL global
#define SHARED local
#define INT64 long
#define X ((int)get_global_id(0))
#define Y ((int)get_global_id(1))
#define WIDTH ((int)get_local_size(0))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FLOAT_OF(bits) as_float(bits)
#define HALF_AT(p, i) vload_half(i, (global const half *)(p))
#endif
#define UNROLL _Pragma("unroll")
