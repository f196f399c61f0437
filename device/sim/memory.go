package sim

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/region"
)

// Poison is every byte of fresh memory, of freed memory, and of the destination
// of a copy or fill that failed late.
const Poison byte = 0xDB

// hostLimit keeps an absurd Capacity from turning into a panic in make.
const hostLimit = min(1<<40, math.MaxInt-7)

type memory struct {
	// Immutable once Alloc has returned.
	dev  *Device
	id   int64
	data []byte
	// mapped means that data is shared with other processes, so it is never poisoned.
	mapped bool

	// Guarded by mu.
	freed bool
	users int // uses by unfinished commands, judged or not
	space space
}

func (m *memory) Size() int64 { return int64(len(m.data)) }

func (m *memory) String() string { return fmt.Sprintf("allocation %d of %s", m.id, m.dev.info.Name) }

// release takes m off the books. The caller holds mu. Whoever then sees that m
// has no users discards it, so that poison never races with a command.
func (m *memory) release() {
	m.freed = true
	m.dev.count.Allocated -= m.dev.cost(m.Size())
	delete(m.dev.mems, m)
}

// discard follows release, once m has no users. The caller does not hold mu.
func (m *memory) discard() error {
	if m.mapped {
		return hostmem.Unmap(m.data)
	}
	fill(m.data, Poison)
	return nil
}

// Alloc returns memory whose address is a multiple of eight, and which is poisoned
// unless it is Shared. Past Capacity or MaxAlloc it returns ErrOutOfMemory.
func (d *Device) Alloc(a device.Allocation) (device.Mem, error) {
	m, err := d.reserve(a.Size)
	if err != nil {
		return nil, err
	}
	if m.mapped = a.Shared != nil; m.mapped {
		m.data, err = hostmem.MapShared(a.Shared, a.Size)
	} else {
		m.data = aligned(a.Size)
		fill(m.data, Poison)
	}
	if err = d.list(m, a.Size, err); err != nil {
		return nil, errors.Join(err, m.discard())
	}
	return m, nil
}

// list follows reserve. It adds m to the device, or after an error takes it off the books.
func (d *Device) list(m *memory, size int64, err error) error {
	mu.Lock()
	defer mu.Unlock()
	if err == nil && d.closed.Load() {
		err = d.Err()
	}
	if err != nil {
		d.count.Allocated -= d.cost(size)
		return err
	}
	d.count.Allocs++
	m.id = d.count.Allocs
	d.mems[m] = struct{}{}
	return nil
}

// reserve counts an allocation before the slow work of making it.
func (d *Device) reserve(size int64) (*memory, error) {
	d.enter(Alloc)
	defer mu.Unlock()
	if err := d.Err(); err != nil {
		return nil, err
	}
	if size <= 0 {
		return nil, d.invalid("allocation of %d bytes", size)
	}
	if err := d.inject(Alloc); err != nil {
		return nil, err
	}
	if limit := min(d.info.MaxAlloc, hostLimit); size > limit {
		return nil, d.wrap(fmt.Errorf("%w: %d bytes asked, and the largest allocation is %d", device.ErrOutOfMemory, size, limit))
	}
	if err := d.take(d.cost(size)); err != nil {
		return nil, err
	}
	return &memory{dev: d}, nil
}

// cost returns the device memory that size bytes take.
func (d *Device) cost(size int64) int64 {
	unit := max(d.info.Granularity, 1)
	return (size + unit - 1) &^ (unit - 1)
}

// A gauge reports Capacity less what is allocated. So a test plays another
// program by calling Alloc itself.
type gauge struct{ dev *Device }

func (g gauge) Available() (int64, error) {
	if err := g.dev.Err(); err != nil {
		return 0, err
	}
	g.dev.calls.Add(1)
	mu.Lock()
	defer mu.Unlock()
	return g.dev.info.Capacity - g.dev.count.Allocated, nil
}

// take charges size bytes to the device. The caller holds mu.
func (d *Device) take(size int64) error {
	if free := d.info.Capacity - d.count.Allocated; size > free {
		return d.wrap(fmt.Errorf("%w: %d bytes asked, %d free", device.ErrOutOfMemory, size, free))
	}
	d.count.Allocated += size
	d.count.Peak = max(d.count.Peak, d.count.Allocated)
	return nil
}

// Free poisons and releases memory. It works on a lost device, where commands
// no longer count as users.
func (d *Device) Free(mem device.Mem) error {
	idle, err := d.free(mem)
	if idle != nil {
		err = cmp.Or(err, idle.discard())
	}
	if d.timing != nil && d.timing.FreeWaits && err == nil {
		d.awaitQueued()
	}
	return err
}

func (d *Device) free(mem device.Mem) (idle *memory, err error) {
	d.enter(Free)
	defer mu.Unlock()
	if d.closed.Load() {
		return nil, d.Err()
	}
	m, err := d.own(mem)
	if err != nil {
		return nil, err
	}
	if m.freed {
		return nil, d.violate("double free of %v", m)
	}
	m.release()
	d.count.Frees++
	if m.users == 0 {
		idle = m
	} else if !d.lost.Load() {
		return nil, d.violate("Free of %v while an unfinished command uses it", m)
	}
	return idle, d.inject(Free)
}

// Bytes returns the memory itself, as a kernel would see it, or nil if it is
// not from this device. The caller must not race with commands that use it.
func (d *Device) Bytes(mem device.Mem) []byte {
	m, err := d.own(mem)
	if err != nil {
		return nil
	}
	return m.data
}

func (d *Device) own(mem device.Mem) (*memory, error) {
	m, _ := mem.(*memory)
	switch {
	case m == nil:
		return nil, d.invalid("memory of type %T is nil or from another backend", mem)
	case m.dev != d:
		return nil, d.invalid("%v is on another device", m)
	}
	return m, nil
}

// A pin is live while it is in its device's list.
type pin struct {
	dev  *Device
	host []byte // keeps the addresses from being reused
}

// Pin records host memory as pinned. Copies are no faster for it.
func (d *Device) Pin(req device.Pin) (device.Pinned, error) {
	d.enter(Pin)
	defer mu.Unlock()
	if err := d.Err(); err != nil {
		return nil, err
	}
	if d.info.Pinning == device.PinNone {
		return nil, d.wrap(fmt.Errorf("pinning: %w", errors.ErrUnsupported))
	}
	if len(req.Host) == 0 {
		return nil, d.invalid("pin of no bytes")
	}
	for _, p := range d.pins {
		if addresses(p.host).Overlaps(addresses(req.Host)) {
			return nil, d.invalid("pin of memory that is pinned already")
		}
	}
	if err := d.inject(Pin); err != nil {
		return nil, err
	}
	p := &pin{dev: d, host: req.Host}
	if err := d.take(p.mirror()); err != nil {
		return nil, err
	}
	d.count.Pinned += int64(len(p.host))
	d.pins = append(d.pins, p)
	return p, nil
}

func (p *pin) Unpin() error {
	d := p.dev
	d.calls.Add(1)
	mu.Lock()
	defer mu.Unlock()
	if !slices.Contains(d.pins, p) {
		return nil
	}
	p.release()
	if c := d.hostUser(addresses(p.host)); c != nil && !d.lost.Load() {
		return d.violate("Unpin of memory that the unfinished %v uses", c)
	}
	return nil
}

// release takes p off the books. The caller holds mu.
func (p *pin) release() {
	d := p.dev
	d.pins = slices.DeleteFunc(d.pins, func(o *pin) bool { return o == p })
	d.count.Pinned -= int64(len(p.host))
	d.count.Allocated -= p.mirror()
}

// mirror returns the device memory that p takes.
func (p *pin) mirror() int64 {
	if p.dev.info.Pinning != device.PinMirrored {
		return 0
	}
	return p.dev.cost(int64(len(p.host)))
}

// hostUser returns an unfinished command of d that uses host addresses in r, or
// nil. The caller holds mu.
func (d *Device) hostUser(r region.Range) *command {
	for q := range d.queues {
		for _, c := range q.pending.all() {
			for i := range c.uses {
				if u := &c.uses[i]; u.mem == nil && u.touches(r) {
					return c
				}
			}
		}
	}
	return nil
}

// addresses returns where b lies. Slices that reach a device have escaped to
// the heap, so they do not move.
func addresses(b []byte) region.Range {
	lo := int64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
	return region.Range{Lo: lo, Hi: lo + int64(len(b))}
}

// aligned returns n bytes that can be viewed as a slice of any Go number.
func aligned(n int64) []byte {
	words := make([]uint64, (n+7)/8)
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(words))), n)
}

func fill(b []byte, v byte) {
	if len(b) == 0 {
		return
	}
	b[0] = v
	const chunk = 32 << 10 // the source stays in cache
	for n := 1; n < len(b); {
		n += copy(b[n:], b[:min(n, chunk)])
	}
}
