package cumem

import (
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/cu"
	"github.com/residency/residency/internal/stream"
)

const (
	warp        = 32
	goodThreads = 256 // a block size that keeps most kernels at full occupancy
)

// A kernel is a stream.Function. It is immutable.
type kernel struct {
	name   string
	handle cu.Function
	params []check.Param // nil if neither the driver nor the PTX tells
	demands

	maxThreads, maxShared int // for one block
	maxBlock, maxGrid     [3]int
}

func (k *kernel) Params() []check.Param { return k.params }

func (k *kernel) Check(l device.Launch) error {
	_, err := k.plan(&l)
	return err
}

// plan checks a launch against the kernel, and returns its shape.
func (k *kernel) plan(l *device.Launch) (g cu.Grid, err error) {
	if k.opaque != "" {
		return g, stream.Invalid("kernel %s has a %s parameter, which no argument suits", k.name, k.opaque)
	}
	for i := range l.Args {
		if a := &l.Args[i]; a.Local > 0 {
			g.Shared = padded(g.Shared) + a.Local
		}
	}
	if g.Shared > 0 && g.Shared > int64(k.maxShared) {
		return g, stream.Invalid("kernel %s has room for %d bytes of shared memory, not %d", k.name, k.maxShared, g.Shared)
	}

	global := atLeastOne(l.Global)
	if g.Threads, err = k.blockFor(global, l.Local); err != nil {
		return g, err
	}
	if n := product(g.Threads); n > k.maxThreads {
		return g, stream.Invalid("kernel %s runs at most %d threads in a block, not %d", k.name, k.maxThreads, n)
	}
	for d := range global {
		if g.Blocks[d] = global[d] / g.Threads[d]; g.Blocks[d] > k.maxGrid[d] {
			return g, stream.Invalid("grid %v in blocks of %v has more than the device's %v blocks", global, g.Threads, k.maxGrid)
		}
	}
	return g, nil
}

// blockFor returns the block of a launch, which meets the kernel's demands. The driver
// cannot be left to check: it takes a block of one thread where another is required.
func (k *kernel) blockFor(global, local [3]int) ([3]int, error) {
	cluster, block := atLeastOne(k.cluster), atLeastOne(local)
	switch none := [3]int{}; {
	case local == none && k.block != none:
		block = k.block
	case local == none:
		block = k.chooseBlock(global, cluster)
	case k.block != none && block != k.block:
		return block, stream.Invalid("kernel %s needs blocks of %v, not %v", k.name, k.block, block)
	}
	for d, n := range global {
		if n%(block[d]*cluster[d]) != 0 {
			return block, stream.Invalid("kernel %s runs in clusters of %v blocks of %v, which do not divide grid %v",
				k.name, cluster, block, global)
		}
	}
	return block, nil
}

// chooseBlock returns a block whose clusters divide global. If no block does so and
// keeps the grid within the device's limits, neither does the result.
func (k *kernel) chooseBlock(global, cluster [3]int) [3]int {
	// First what the limits demand: y and z allow only 65,535 blocks.
	block := [3]int{1, 1, 1}
	for d, n := range global {
		most := min(k.maxBlock[d], k.maxThreads/product(block))
		for size := (n-1)/k.maxGrid[d] + 1; size <= most; size++ {
			if n%(size*cluster[d]) == 0 {
				block[d] = size
				break
			}
		}
	}
	// Then grow it, from x, along which neighbouring threads share a warp.
	for d, n := range global {
		room := min(goodThreads, k.maxThreads) / product(block)
		block[d] *= bestFactor(n/block[d]/cluster[d], min(room, k.maxBlock[d]/block[d]))
	}
	return block
}

// bestFactor returns the largest factor of n that is at most limit, or one. It
// prefers whole warps.
func bestFactor(n, limit int) int {
	step := 1
	if n%warp == 0 && limit >= warp {
		step = warp
	}
	for f := min(n, limit) / step * step; f > 1; f -= step {
		if n%f == 0 {
			return f
		}
	}
	return 1
}

func atLeastOne(v [3]int) [3]int { return [3]int{max(v[0], 1), max(v[1], 1), max(v[2], 1)} }

func product(v [3]int) int { return v[0] * v[1] * v[2] }
