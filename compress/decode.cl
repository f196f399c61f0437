// This is both OpenCL C and CUDA C. After a change, run go generate to make decode.ptx from it.
// page.go describes the layout, and has the same in Go.

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define FUNCTION static __device__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define PAGE blockIdx.x
#define ITEM threadIdx.x
#define BARRIER __syncthreads()
#else
#define KERNEL kernel void
#define FUNCTION
#define GLOBAL global
#define LOCAL local
#define SHARED local
#define PAGE get_group_id(0)
#define ITEM get_local_id(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif

#define ITEMS 128 // work items for one page
#define PAGE_WORDS 1024
#define PAGE_QUADS (PAGE_WORDS / 4)
#define HEADER_WORDS 2
#define GROUP_WORDS 3

// decode_two makes two elements, from the low byte and the low nibble of each 16 bits.
FUNCTION unsigned decode_two(unsigned bytes, unsigned codes, unsigned lowest) {
	codes &= 0x000f000fu;
	unsigned zeros = ((codes + 0x00010001u) >> 4) & 0x00010001u;
	unsigned exponents = (codes + lowest * 0x00010001u) & ~(zeros * 0xffu);
	return ((bytes & 0x00800080u) << 8) | (exponents << 7) | (bytes & 0x007f007fu);
}

// put_two writes those of two elements that lie below end and are not before the start of plain.
FUNCTION void put_two(GLOBAL unsigned short *plain, int at, int end, unsigned two) {
	if (at >= 0 && at < end) plain[at] = (unsigned short)two;
	if (at + 1 >= 0 && at + 1 < end) plain[at + 1] = (unsigned short)(two >> 16);
}

// decode_bfloat16 writes n elements to plain, from the one whose index modulo 2^32 is first. Both
// pointers are multiples of 16.
KERNEL decode_bfloat16(GLOBAL unsigned short *plain, GLOBAL const uint4 *pages, unsigned first, int n) {
	// The page is loaded whole, so that the loads are wide and none waits for the header.
	SHARED uint4 quads[PAGE_QUADS];
	int item = (int)ITEM;
	GLOBAL const uint4 *page = pages + (size_t)PAGE * PAGE_QUADS;
	for (int i = 0; i < PAGE_QUADS; i += ITEMS) quads[i + item] = page[i + item];
	BARRIER;

	LOCAL const unsigned *words = (LOCAL const unsigned *)quads;
	int start = (int)(words[0] - first); // negative if the page starts before plain
	int elements = (int)(words[1] & 0xfffu), exceptions = (int)((words[1] >> 12) & 0xfffu);
	unsigned lowest = words[1] >> 24;
	int end = min(start + elements, n);

	for (int g = item; 8 * g < elements; g += ITEMS) {
		LOCAL const unsigned *group = words + HEADER_WORDS + g * GROUP_WORDS;
		uint4 eight;
		eight.x = decode_two(group[0], group[2], lowest);
		eight.y = decode_two(group[1], group[2] >> 4, lowest);
		eight.z = decode_two(group[0] >> 8, group[2] >> 8, lowest);
		eight.w = decode_two(group[1] >> 8, group[2] >> 12, lowest);
		int at = start + 8 * g;
		if (at >= 0 && at + 8 <= end && (at & 7) == 0) {
			((GLOBAL uint4 *)plain)[at >> 3] = eight;
		} else {
			put_two(plain, at, end, eight.x);
			put_two(plain, at + 2, end, eight.y);
			put_two(plain, at + 4, end, eight.z);
			put_two(plain, at + 6, end, eight.w);
		}
	}
	BARRIER; // an exception overwrites what another item has written

	for (int i = item; i < exceptions; i += ITEMS) {
		unsigned exception = words[PAGE_WORDS - 1 - i];
		int at = start + (int)(exception & 0xffffu);
		if (at >= 0 && at < end) plain[at] = (unsigned short)(exception >> 16);
	}
}
