package blas

import "github.com/residency/residency/device"

// TileKernel names the kernel of [TileSource] and [Library.TileSource]. Its arguments are
// the packed float32 tiles C, A and B, their side as an int32, and an int32 that is zero
// to add A×B to C, and otherwise overwrites C.
const TileKernel = "gemm"

// TileSource returns our own kernel, for where there is no library. Except in Go, the side
// of its tiles is a multiple of TileMultiple, up to MaxTile.
func TileSource() device.Source {
	return device.Source{OpenCL: openCL + body, CUDA: cuda + body, Go: map[string]device.Func{TileKernel: gemmInGo}}
}

// TileGrid returns the grid and the group of our own kernel. A library ignores them.
func TileGrid(side int) (global, local [3]int) {
	items := (side + TileMultiple - 1) / TileMultiple * group
	return [3]int{items, items}, [3]int{group, group}
}

// TileSource returns the library's form of the same kernel.
func (l Library) TileSource(t Type) device.Source {
	form := l.Gemm(func(c *device.Call) Product {
		n := int(device.Scalar[int32](c, 3))
		return Product{M: n, N: n, K: n, Type: t, Add: device.Scalar[int32](c, 4) == 0}
	})
	return device.Source{Native: map[string][]device.Native{TileKernel: {form}}}
}

// A group of 16×16 work items computes a 64×64 block of C, 4×4 elements each.
const (
	group        = 16
	TileMultiple = 64
	MaxTile      = 1 << 15 // the kernel indexes a tile with an int
)

// The macros before body make it OpenCL C or CUDA C.
const body = `
KERNEL gemm(GLOBAL float *c, GLOBAL const float *a, GLOBAL const float *b, int n, int first) {
	SHARED float as[16][65], bs[16][64]; // the odd width spreads the transposing stores over banks
	int x = LOCAL_X, y = LOCAL_Y, row = 64*GROUP_Y, col = 64*GROUP_X;
	float sum[4][4] = {{0}};
	for (int k0 = 0; k0 < n; k0 += 16) {
		for (int i = 0; i < 4; i++) {
			as[x][y + 16*i] = a[(row + y + 16*i)*n + k0 + x];
			bs[y][x + 16*i] = b[(k0 + y)*n + col + x + 16*i];
		}
		BARRIER;
		for (int k = 0; k < 16; k++)
			for (int i = 0; i < 4; i++)
				for (int j = 0; j < 4; j++)
					sum[i][j] += as[k][y + 16*i] * bs[k][x + 16*j];
		BARRIER;
	}
	for (int i = 0; i < 4; i++)
		for (int j = 0; j < 4; j++) {
			int at = (row + y + 16*i)*n + col + x + 16*j;
			c[at] = first ? sum[i][j] : c[at] + sum[i][j];
		}
}`

const openCL = `
#define KERNEL kernel void
#define GLOBAL global
#define SHARED local
#define LOCAL_X get_local_id(0)
#define LOCAL_Y get_local_id(1)
#define GROUP_X get_group_id(0)
#define GROUP_Y get_group_id(1)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
`

const cuda = `
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define SHARED __shared__
#define LOCAL_X threadIdx.x
#define LOCAL_Y threadIdx.y
#define GROUP_X blockIdx.x
#define GROUP_Y blockIdx.y
#define BARRIER __syncthreads()
`

func gemmInGo(call *device.Call) error {
	c, a, b := device.Slice[float32](call, 0), device.Slice[float32](call, 1), device.Slice[float32](call, 2)
	n := int(device.Scalar[int32](call, 3))
	if device.Scalar[int32](call, 4) != 0 {
		clear(c)
	}
	for i := range n {
		row := c[i*n:][:n]
		for k, factor := range a[i*n:][:n] {
			for j, v := range b[k*n:][:n] {
				row[j] += factor * v
			}
		}
	}
	return nil
}
