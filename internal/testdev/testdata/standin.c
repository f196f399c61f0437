// A stand-in for NVIDIA's driver, with three devices in host memory, of which the
// first two are peers. Work is done at once, under one lock, but events can be
// made to lag. It refuses what the real driver is documented to refuse, and counts
// as a violation what the real one might answer with a crash.
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "standin.h"

enum { DEVICES = 3, CAPACITY = 256 << 20, MAX_PITCH = 4096, MAX_DEPTH = 8, MAPPED = 1 << DEVICES };
enum { GRANULARITY = 2 << 20, DEFAULT_SHARED = 48 << 10, MAX_SHARED = 227 << 10 };

#ifndef CAPABILITY
#define CAPABILITY 90
#endif

struct CUctx_st { int refs, peers; };

enum kind { MEMORY, PIN, STREAM, EVENT, MODULE, HANDLE, ADDRESSES };
typedef struct object {
	struct object *next;
	enum kind kind;
	CUcontext context;
	char *at;    // of memory or a pin
	size_t size;
	int lagging; // of an event
	int fd;      // of a handle
	int readers; // of mapped memory: a bit for each device that may read it, and MAPPED
} object;

static pthread_mutex_t mu = PTHREAD_MUTEX_INITIALIZER;
// Guarded by mu.
static struct CUctx_st contexts[DEVICES];
static object *objects;
static int violations, calls, holding, sticky, fail_code, fail_skip;
static char fail_name[64];

static __thread CUcontext stack[MAX_DEPTH];
static __thread int depth;
#define CURRENT (depth ? stack[depth - 1] : NULL)

static CUresult violation(const char *call, const char *what) {
	fprintf(stderr, "stand-in: %s: %s\n", call, what);
	violations++;
	return CUDA_ERROR_INVALID_CONTEXT;
}

static void unlock(pthread_mutex_t **m) { pthread_mutex_unlock(*m); }
#define LOCK pthread_mutex_t *held __attribute__((cleanup(unlock))) = &mu; pthread_mutex_lock(held)

static CUresult injected(const char *call) {
	calls++;
	if (strcmp(call, fail_name) || fail_skip-- > 0) return 0;
	fail_name[0] = 0;
	return fail_code;
}

// With -DTAKES_SIGNALS, calls that may start a compiler install a handler as one would.
static void take_signals(void) {
#ifdef TAKES_SIGNALS
	signal(SIGUSR2, _exit);
#endif
}

// CALL begins any function, RELEASE one that needs a context, and WORK one that
// also fails after a fault.
#define TRY(x) do { CUresult r = (x); if (r) return r; } while (0)
#define CALL LOCK; TRY(injected(__func__))
#define RELEASE CALL; if (!CURRENT || !CURRENT->refs) return violation(__func__, "no live context")
#define WORK RELEASE; TRY(sticky)
#define OWN(handle, kind) if (!owned(handle, kind)) return violation(__func__, #handle " is dead or of another context")
#define REQUIRE(x) if (!(x)) return CUDA_ERROR_INVALID_VALUE

static void *make(enum kind kind, void *at, size_t size) {
	object *o = malloc(sizeof *o);
	*o = (object){objects, kind, CURRENT, at, size, 0};
	return objects = o;
}

static int owned(void *handle, enum kind kind) {
	for (object *o = objects; o; o = o->next)
		if (o == handle) return o->kind == kind && o->context == CURRENT;
	return 0;
}

static CUresult destroy(void *handle) {
	object **p = &objects;
	while (*p != handle) p = &(*p)->next;
	*p = (*p)->next;
	free(handle);
	return sticky;
}

static object *overlapping(enum kind kind, const void *at, size_t size) {
	for (object *o = objects; o; o = o->next)
		if (o->kind == kind && (char *)at < o->at + o->size && o->at < (char *)at + size) return o;
	return NULL;
}

static int within(object *o, const void *at, size_t size) {
	return o && o->at <= (char *)at && (char *)at + size <= o->at + o->size;
}

static int in_context(CUcontext c, CUdeviceptr p, size_t size) {
	object *o = overlapping(MEMORY, (void *)p, size);
	return within(o, (void *)p, size) && o->context == c && (!o->readers || o->readers >> (CURRENT - contexts) & 1);
}

static int reachable(CUdeviceptr p, size_t size) {
	for (int d = 0; d < DEVICES; d++)
		if (in_context(&contexts[d], p, size)) return &contexts[d] == CURRENT || CURRENT->peers >> d & 1;
	return 0;
}

// Host memory that starts in a registration must end in it.
static int uniform(const void *at, size_t size) {
	object *o = overlapping(PIN, at, 1);
	return !o || within(o, at, size);
}

// The kernel refuses to read into memory that is not writable.
static int writable(void *at) {
	int ends[2];
	if (pipe(ends)) abort();
	int ok = write(ends[1], at, 1) == 1 && read(ends[0], at, 1) == 1;
	close(ends[0]), close(ends[1]);
	return ok;
}

static size_t used(void) {
	size_t n = 0;
	for (object *o = objects; o; o = o->next) n += o->kind == MEMORY && o->context == CURRENT ? o->size : 0;
	return n;
}

// Controls for tests.

void standin_fail(const char *name, int skip, int code) {
	LOCK;
	snprintf(fail_name, sizeof fail_name, "%s", name);
	fail_skip = skip, fail_code = code;
}

void standin_hold(int on) {
	LOCK;
	holding = on;
	for (object *o = objects; o && !on; o = o->next) o->lagging = 0;
}

int standin_violations(void) { LOCK; return violations; }
int standin_calls(void) { LOCK; return calls; }

int standin_live(void) {
	LOCK;
	int n = 0;
	for (object *o = objects; o; o = o->next) n++;
	for (int d = 0; d < DEVICES; d++) n += contexts[d].refs;
	return n;
}

// Devices and contexts.

CUresult cuInit(unsigned flags) { CALL; take_signals(); REQUIRE(!flags); return 0; }
CUresult cuDriverGetVersion(int *v) { CALL; *v = 13000; return 0; }
CUresult cuDeviceGetCount(int *n) { CALL; *n = DEVICES; return 0; }
CUresult cuDeviceGet(CUdevice *d, int i) { CALL; *d = i; return 0; }
CUresult cuDeviceGetName(char *s, int n, CUdevice d) { CALL; snprintf(s, n, "Stand-in %d", d); return 0; }
CUresult cuDeviceTotalMem_v2(size_t *n, CUdevice d) { CALL; *n = CAPACITY; return 0; }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice a, CUdevice b) { CALL; *can = a + b == 1; return 0; }

CUresult cuGetErrorName(CUresult code, const char **name) {
	*name = code == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
	REQUIRE(*name);
	return 0;
}

CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice d) {
	CALL;
	switch (a) {
	case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
	case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
	case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: *v = 1024; return 0;
	case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: *v = 64; return 0;
	case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: *v = INT32_MAX; return 0;
	case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
	case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: *v = 65535; return 0;
	case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: *v = DEFAULT_SHARED; return 0;
	case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *v = MAX_SHARED; return 0;
	case CU_DEVICE_ATTRIBUTE_MAX_PITCH: *v = MAX_PITCH; return 0;
	case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *v = 4; return 0;
	case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *v = CAPABILITY / 10; return 0;
	case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *v = CAPABILITY % 10; return 0;
	case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: *v = d != 2; return 0;
	default: return CUDA_ERROR_INVALID_VALUE;
	}
}

#ifndef OLD_DRIVER
CUresult cuDeviceGetUuid_v2(CUuuid *id, CUdevice d) { CALL; memset(id, 0xA0 + d, sizeof *id); return 0; }
#endif

CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) {
	CALL;
	if (!(*c = &contexts[d])->refs++) take_signals();
	return 0;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice d) {
	CALL;
	if (!contexts[d].refs) return violation(__func__, "not retained");
	if (--contexts[d].refs) return 0;
	for (object *o = objects; o; o = o->next)
		if (o->context == &contexts[d]) return violation(__func__, "context destroyed under its objects");
	return 0;
}

CUresult cuCtxPushCurrent_v2(CUcontext c) {
	CALL;
	if (depth == MAX_DEPTH || !c || !c->refs) return violation(__func__, "too deep, or no live context");
	stack[depth++] = c;
	return 0;
}

CUresult cuCtxPopCurrent_v2(CUcontext *c) {
	CALL;
	if (!depth) return violation(__func__, "nothing to pop");
	*c = stack[--depth];
	return 0;
}

CUresult cuCtxGetCurrent(CUcontext *c) { CALL; *c = CURRENT; return 0; }
CUresult cuCtxGetDevice(CUdevice *d) { WORK; *d = CURRENT - contexts; return 0; }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
	WORK;
	int bit = 1 << (peer - contexts);
	if (CURRENT->peers & bit) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
	CURRENT->peers |= bit;
	return 0;
}

// Memory.

CUresult cuMemGetInfo_v2(size_t *left, size_t *total) { WORK; *left = CAPACITY - used(), *total = CAPACITY; return 0; }

CUresult cuMemGetAllocationGranularity(size_t *n, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags flags) {
	CALL;
	REQUIRE(p->type == CU_MEM_ALLOCATION_TYPE_PINNED && p->location.type == CU_MEM_LOCATION_TYPE_DEVICE && !flags);
	if (p->location.id == 2) return CUDA_ERROR_NOT_SUPPORTED;
	*n = GRANULARITY << p->location.id;
	return 0;
}

CUresult cuMemAlloc_v2(CUdeviceptr *p, size_t size) {
	WORK;
	REQUIRE(size);
	void *at;
	if (used() + size > CAPACITY || posix_memalign(&at, 256, size)) return CUDA_ERROR_OUT_OF_MEMORY;
	make(MEMORY, at, size);
	*p = (uintptr_t)at;
	return 0;
}

CUresult cuMemFree_v2(CUdeviceptr p) {
	RELEASE;
	object *memory = overlapping(MEMORY, (void *)p, 1);
	OWN(memory, MEMORY);
	REQUIRE(!memory->readers);
	free((void *)p);
	return destroy(memory);
}

// Memory that can be exported lies in a file with no name.

static CUresult make_handle(CUmemGenericAllocationHandle *h, int fd) {
	struct stat st;
	REQUIRE(!fstat(fd, &st));
	object *o = make(HANDLE, NULL, st.st_size);
	o->fd = fd, *h = (uintptr_t)o;
	return 0;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *h, size_t size, const CUmemAllocationProp *p, unsigned long long flags) {
	WORK;
	REQUIRE(size && size % (GRANULARITY << p->location.id) == 0 && &contexts[p->location.id] == CURRENT && !flags);
	REQUIRE(p->type == CU_MEM_ALLOCATION_TYPE_PINNED && p->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
	if (used() + size > CAPACITY) return CUDA_ERROR_OUT_OF_MEMORY;
	FILE *f = tmpfile();
	int fd = fcntl(fileno(f), F_DUPFD_CLOEXEC, 0);
	fclose(f);
	if (ftruncate(fd, size) || write(fd, "not zeros", 9) != 9) abort();
	return make_handle(h, fd);
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle h, CUmemAllocationHandleType type, unsigned long long flags) {
	WORK;
	OWN((void *)h, HANDLE);
	REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
	*(int *)fd = dup(((object *)h)->fd);
	return 0;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *h, void *fd, CUmemAllocationHandleType type) {
	WORK;
	REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
	return make_handle(h, fcntl((intptr_t)fd, F_DUPFD_CLOEXEC, 0));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle h) {
	RELEASE;
	OWN((void *)h, HANDLE);
	close(((object *)h)->fd);
	return destroy((void *)h);
}

CUresult cuMemAddressReserve(CUdeviceptr *p, size_t size, size_t align, CUdeviceptr at, unsigned long long flags) {
	WORK;
	REQUIRE(size && size % GRANULARITY == 0 && !align && !at && !flags);
	*p = (uintptr_t)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
	make(ADDRESSES, (void *)*p, size);
	return 0;
}

CUresult cuMemAddressFree(CUdeviceptr p, size_t size) {
	RELEASE;
	object *o = overlapping(ADDRESSES, (void *)p, 1);
	OWN(o, ADDRESSES);
	REQUIRE(o->size == size && !overlapping(MEMORY, (void *)p, size));
	munmap((void *)p, size);
	return destroy(o);
}

CUresult cuMemMap(CUdeviceptr p, size_t size, size_t offset, CUmemGenericAllocationHandle h, unsigned long long flags) {
	WORK;
	OWN((void *)h, HANDLE);
	REQUIRE(within(overlapping(ADDRESSES, (void *)p, 1), (void *)p, size) && size == ((object *)h)->size && !offset && !flags);
	mmap((void *)p, size, PROT_NONE, MAP_SHARED | MAP_FIXED, ((object *)h)->fd, 0);
	((object *)make(MEMORY, (void *)p, size))->readers = MAPPED;
	return 0;
}

CUresult cuMemUnmap(CUdeviceptr p, size_t size) {
	RELEASE;
	object *o = overlapping(MEMORY, (void *)p, 1);
	OWN(o, MEMORY);
	REQUIRE(o->readers && o->size == size);
	mmap((void *)p, size, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
	return destroy(o);
}

CUresult cuMemSetAccess(CUdeviceptr p, size_t size, const CUmemAccessDesc *a, size_t n) {
	WORK;
	object *o = overlapping(MEMORY, (void *)p, 1);
	REQUIRE(o && o->readers && o->size == size && n == 1 && a->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
	o->readers |= 1 << a->location.id;
	if (&contexts[a->location.id] == o->context)
		mprotect((void *)p, size, a->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? PROT_READ | PROT_WRITE : PROT_READ);
	return 0;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr p) {
	WORK;
	object *o = overlapping(MEMORY, (void *)p, 1);
	if (!o) return CUDA_ERROR_NOT_FOUND;
	*base = (uintptr_t)o->at, *size = o->size;
	return 0;
}

CUresult cuPointerGetAttribute(void *v, CUpointer_attribute a, CUdeviceptr p) {
	WORK;
	object *pin = overlapping(PIN, (void *)p, 1), *o = overlapping(MEMORY, (void *)p, 1);
	if (pin && a == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) return *(void **)v = pin->at, 0;
	if (pin && a == CU_POINTER_ATTRIBUTE_RANGE_SIZE) return *(size_t *)v = pin->size, 0;
	REQUIRE(o && a == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
	*(int *)v = o->context - contexts;
	return 0;
}

CUresult cuMemHostRegister_v2(void *p, size_t size, unsigned flags) {
	WORK;
	REQUIRE(size && (flags & ~CU_MEMHOSTREGISTER_READ_ONLY) == CU_MEMHOSTREGISTER_PORTABLE);
	REQUIRE(flags & CU_MEMHOSTREGISTER_READ_ONLY || writable(p));
	if (overlapping(PIN, p, size)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	make(PIN, p, size);
	return 0;
}

CUresult cuMemHostUnregister(void *p) {
	RELEASE;
	object *o = overlapping(PIN, p, 1);
	return o && o->at == p ? destroy(o) : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

#define COPY(ok, dst, src) WORK; OWN(s, STREAM); REQUIRE(ok); memcpy((void *)dst, (void *)src, n); return 0

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dst, const void *src, size_t n, CUstream s) {
	COPY(in_context(CURRENT, dst, n) && uniform(src, n), dst, src);
}

CUresult cuMemcpyDtoHAsync_v2(void *dst, CUdeviceptr src, size_t n, CUstream s) {
	COPY(uniform(dst, n) && in_context(CURRENT, src, n), dst, src);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr dst, CUdeviceptr src, size_t n, CUstream s) {
	COPY(in_context(CURRENT, dst, n) && in_context(CURRENT, src, n), dst, src);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t n, CUstream s) {
	COPY(in_context(to, dst, n) && in_context(from, src, n), dst, src);
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *c, CUstream s) {
	WORK;
	OWN(s, STREAM);
	int up = c->srcMemoryType == CU_MEMORYTYPE_HOST, down = c->dstMemoryType == CU_MEMORYTYPE_HOST;
	size_t w = c->WidthInBytes, h = c->Height;
	const char *src = up ? c->srcHost : (void *)c->srcDevice;
	char *dst = down ? c->dstHost : (void *)c->dstDevice;
	if (c->srcXInBytes || c->srcY || c->dstXInBytes || c->dstY || c->srcPitch > MAX_PITCH || c->dstPitch > MAX_PITCH ||
	    !(up || c->srcMemoryType == CU_MEMORYTYPE_DEVICE) || !(down || c->dstMemoryType == CU_MEMORYTYPE_DEVICE) ||
	    !(up || reachable(c->srcDevice, (h - 1) * c->srcPitch + w)) ||
	    !(down || reachable(c->dstDevice, (h - 1) * c->dstPitch + w)))
		return violation(__func__, "a copy that could be known to fail");
	REQUIRE(uniform(src, (h - 1) * c->srcPitch + w) && uniform(dst, (h - 1) * c->dstPitch + w));
	REQUIRE(up || down || (c->srcPitch | c->dstPitch) % 64 == 0);
	for (size_t y = 0; y < h; y++) memcpy(dst + y * c->dstPitch, src + y * c->srcPitch, w);
	return 0;
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char v, size_t n, CUstream s) {
	WORK;
	OWN(s, STREAM);
	REQUIRE(in_context(CURRENT, dst, n));
	memset((void *)dst, v, n);
	return 0;
}

// Streams and events.

CUresult cuStreamCreate(CUstream *s, unsigned flags) {
	WORK;
	REQUIRE(flags == CU_STREAM_NON_BLOCKING);
	*s = make(STREAM, NULL, 0);
	return 0;
}

CUresult cuStreamDestroy_v2(CUstream s) { RELEASE; OWN(s, STREAM); return destroy(s); }
CUresult cuStreamSynchronize(CUstream s) { WORK; OWN(s, STREAM); return 0; }
CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned flags) { WORK; OWN(s, STREAM); OWN(e, EVENT); return 0; }
CUresult cuStreamGetCtx(CUstream s, CUcontext *c) { WORK; *c = ((object *)s)->context; return 0; }

CUresult cuEventCreate(CUevent *e, unsigned flags) {
	WORK;
	REQUIRE(flags == CU_EVENT_DISABLE_TIMING);
	*e = make(EVENT, NULL, 0);
	return 0;
}

CUresult cuEventDestroy_v2(CUevent e) { RELEASE; OWN(e, EVENT); return destroy(e); }
CUresult cuEventRecord(CUevent e, CUstream s) { WORK; OWN(e, EVENT); OWN(s, STREAM); ((object *)e)->lagging = holding; return 0; }
CUresult cuEventQuery(CUevent e) { WORK; OWN(e, EVENT); return ((object *)e)->lagging ? CUDA_ERROR_NOT_READY : 0; }

#include "kernels.h"
