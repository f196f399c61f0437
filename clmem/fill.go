package clmem

import (
	"errors"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/sigguard"
	"github.com/residency/residency/internal/stream"
)

// fillSource sets bytes lo to hi. An item has one aligned word of fillWord bytes.
const fillSource = `
__kernel void fill(__global uchar *p, ulong lo, ulong hi, uchar value) {
	ulong at = (lo / 16 + get_global_id(0)) * 16;
	if (lo <= at && at + 16 <= hi)
		*(__global uint4 *)(p + at) = (uint4)(value * 0x01010101u);
	else
		for (ulong i = max(at, lo); i < min(at + 16, hi); i++) p[i] = value;
}`

const (
	fillWord  = 16
	fillItems = 256 // the grid is a multiple of this, so that it divides into good groups
)

// A filler fills what lies beyond traits.fillLimit. Smaller pieces would not help the
// driver, as it is their offset that overflows, and sub-buffers are fragile on it.
type filler struct {
	mu sync.Mutex
	// Set once, under mu, before any buffer that needs them is handed out.
	module *module
	kernel *kernel
}

func (t *traits) fillsItself(end int64) bool { return t.fillLimit == 0 || end <= t.fillLimit }

// prepareFills builds the kernel if a buffer of the given size needs it. That is not
// left to the first fill, which must not wait.
func (d *driver) prepareFills(size int64) error {
	if d.traits.fillsItself(size) {
		return nil
	}
	f := &d.filler
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.module != nil {
		return nil
	}
	defer sigguard.Enter().Leave()
	m, err := d.compile(fillSource, "")
	if err != nil {
		return err
	}
	k, err := m.Function("fill")
	if err != nil {
		return errors.Join(err, m.Release())
	}
	f.module, f.kernel = m, k.(*kernel)
	return nil
}

func (f *filler) fill(q *queue, m *stream.Mem, lo, hi int64, value byte, s cl.Sync) (cl.Event, error) {
	words := (hi-1)/fillWord - lo/fillWord + 1
	return f.kernel.launch(q, &device.Launch{
		Global: [3]int{int((words + fillItems - 1) / fillItems * fillItems)},
		Args:   []device.Arg{{Mem: m, Size: m.Size()}, device.Value(lo), device.Value(hi), device.Value(value)},
	}, s)
}

func (f *filler) release() error {
	if f.module == nil {
		return nil
	}
	return f.module.Release()
}
