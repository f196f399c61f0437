package task_test

import (
	"errors"
	"math"
	"math/cmplx"
	"strings"

	"github.com/residency/residency/device"
	"github.com/residency/residency/task"
)

// kernelText is both OpenCL C and CUDA C, given the macros of each.
const kernelText = `
K factorial(G u64 *out, int n) { u64 f = 1; for (int i = 2; i <= n; i++) f *= i; *out = f; }
K add(G unsigned *out, G const unsigned *a, G const unsigned *b) { out[X] = a[X] + b[X]; }
K saxpy(G float *z, float a, G const float *x, G const float *y) { z[X] = a*x[X] + y[X]; }
K blend(G unsigned *x, G const unsigned *v, unsigned k) { x[X] = x[X]*k + v[X]; }
K via(G unsigned *x, G unsigned *scratch, G const unsigned *v) { scratch[X] = v[X]; x[X] = scratch[X]; }
K set(G unsigned *x, unsigned k) { x[X] = k + X; }
K gemm(G float *c, G const float *a, G const float *b, int n) {
	float s = 0;
	for (int k = 0; k < n; k++) s += a[Y*n+k] * b[k*n+X];
	c[Y*n+X] = s;
}
K stage(G float *dst, G const float *src, int p, int h) {
	int i = X, k = i & (p-1), j = 2*(i-k) + k;
	float t = -3.14159265f*k/p, c = cos(t), s = sin(t), u = src[2*(i+h)], v = src[2*(i+h)+1];
	float re = u*c - v*s, im = u*s + v*c;
	dst[2*j] = src[2*i] + re; dst[2*j+1] = src[2*i+1] + im;
	dst[2*(j+p)] = src[2*i] - re; dst[2*(j+p)+1] = src[2*i+1] - im;
}
K ignore(G unsigned *empty, i64 origin, i64 pitch, G unsigned *out) { *out = 1 + origin + pitch; }
K blendRows(G unsigned *x, G int *xs, i64 xp, G unsigned *v, G int *vs, i64 vp, unsigned k) { G unsigned *p = x + xs[Y]*xp/4 + X; *p = *p*k + v[vs[Y]*vp/4 + X]; }
K tile(G unsigned *x, i64 origin, i64 pitch, unsigned k) { G unsigned *p = x + (origin + Y*pitch)/4 + X; *p = *p*k + 1; }
`

var program = task.NewProgram(device.Source{
	OpenCL: strings.NewReplacer("K ", "kernel void ", "G ", "global ", "u64", "ulong", "i64", "long",
		"X", "get_global_id(0)", "Y", "get_global_id(1)").Replace(kernelText),
	CUDA: strings.NewReplacer("K ", `extern "C" __global__ void `, "G ", "", "u64", "unsigned long long", "i64", "long long",
		"X", "(blockIdx.x*blockDim.x+threadIdx.x)", "Y", "(blockIdx.y*blockDim.y+threadIdx.y)").Replace(kernelText),
	Go: goKernels,
})

var goKernels = map[string]device.Func{
	"factorial": each(func(c *device.Call, _, _ int) {
		device.Slice[uint64](c, 0)[0] = factorial(int(device.Scalar[int32](c, 1)))
	}),
	"add": each(func(c *device.Call, x, _ int) { words(c, 0)[x] = words(c, 1)[x] + words(c, 2)[x] }),
	"saxpy": each(func(c *device.Call, x, _ int) {
		floats(c, 0)[x] = device.Scalar[float32](c, 1)*floats(c, 2)[x] + floats(c, 3)[x]
	}),
	"blend": each(func(c *device.Call, x, _ int) {
		words(c, 0)[x] = words(c, 0)[x]*device.Scalar[uint32](c, 2) + words(c, 1)[x]
	}),
	"blendRows": each(func(c *device.Call, x, y int) {
		at := func(arg int) *uint32 {
			return &words(c, arg)[int(device.Slice[int32](c, arg+1)[y])*int(device.Scalar[int64](c, arg+2))/4+x]
		}
		*at(0) = *at(0)*device.Scalar[uint32](c, 6) + *at(3)
	}),
	"via": each(func(c *device.Call, x, _ int) {
		words(c, 1)[x] = words(c, 2)[x]
		words(c, 0)[x] = words(c, 1)[x]
	}),
	"set": each(func(c *device.Call, x, _ int) { words(c, 0)[x] = device.Scalar[uint32](c, 1) + uint32(x) }),
	"gemm": func(c *device.Call) error {
		copy(floats(c, 0), product(floats(c, 1), floats(c, 2), int(device.Scalar[int32](c, 3))))
		return nil
	},
	"stage": each(func(c *device.Call, i, _ int) {
		dst, src := device.Slice[complex64](c, 0), device.Slice[complex64](c, 1)
		p, half := int(device.Scalar[int32](c, 2)), int(device.Scalar[int32](c, 3))
		k := i & (p - 1)
		turned := src[i+half] * complex64(cmplx.Rect(1, -math.Pi*float64(k)/float64(p)))
		dst[2*(i-k)+k], dst[2*(i-k)+k+p] = src[i]+turned, src[i]-turned
	}),
	"tile": each(func(c *device.Call, x, y int) {
		p := &words(c, 0)[int(device.Scalar[int64](c, 1)+int64(y)*device.Scalar[int64](c, 2))/4+x]
		*p = *p*device.Scalar[uint32](c, 3) + 1
	}),
	"ignore": func(c *device.Call) error {
		words(c, 3)[0] = uint32(1 + int64(len(c.Args[0])) + device.Scalar[int64](c, 1) + device.Scalar[int64](c, 2))
		return nil
	},
	"swap":  each(func(c *device.Call, x, _ int) { words(c, 0)[x], words(c, 1)[x] = words(c, 1)[x], words(c, 0)[x] }),
	"panic": func(*device.Call) error { panic("boom") },
	"check": func(c *device.Call) error {
		if words(c, 0)[0]++; device.Scalar[uint32](c, 1) != 0 {
			return errKernel
		}
		return nil
	},
}

var errKernel = errors.New("the kernel failed")

func words(c *device.Call, i int) []uint32   { return device.Slice[uint32](c, i) }
func floats(c *device.Call, i int) []float32 { return device.Slice[float32](c, i) }

func each(item func(c *device.Call, x, y int)) device.Func {
	return func(c *device.Call) error {
		for y := range c.Global[1] {
			for x := range c.Global[0] {
				item(c, x+c.Offset[0], y+c.Offset[1])
			}
		}
		return nil
	}
}

func factorial(n int) uint64 {
	f := uint64(1)
	for i := 2; i <= n; i++ {
		f *= uint64(i)
	}
	return f
}

// product multiplies rows of n by a square matrix.
func product(a, b []float32, n int) []float32 {
	c := make([]float32, len(a))
	for i := range c {
		for k := range n {
			c[i] += a[i/n*n+k] * b[k*n+i%n]
		}
	}
	return c
}
