// Package hostpin pins the chunks of the host's pool that cross a link again and again, so that
// their copies need no staging and none of the host's cores.
package hostpin

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/signal"
	"github.com/residency/residency/region"
)

const (
	// crossings is how many times its size a chunk copies before it is pinned. By then staging
	// has cost about what pinning will, so a chunk that is soon freed loses little.
	crossings = 4
	// minChunk is the least that is worth a pin. A driver copies less about as fast without.
	minChunk = 256 << 10
)

// A Host is the device of the host's pool. It unpins a chunk before it frees it.
type Host struct {
	// Immutable.
	device.Device
	log *slog.Logger

	mu sync.Mutex
	// Guarded by mu, as are the chunks.
	chunks  map[device.Mem]*chunk // those that have been copied
	places  *region.Map[struct{}] // the addresses of all chunks
	changed signal.Signal         // fires when a chunk stops being busy, or a busy one loses its last copy
}

type chunk struct {
	copies int  // under way, on any device
	busy   bool // it is being pinned or unpinned, which drivers forbid during a copy
	stuck  bool // a driver would not unpin it

	uses map[*Link]use
}

// A use is what one link has done with a chunk.
type use struct {
	pin     device.Pinned
	crossed int64 // bytes, since the last attempt to pin
	refused int   // attempts; each doubles the wait for the next
}

// New returns a host that reports to log what drivers refuse.
func New(log *slog.Logger) *Host {
	return &Host{Device: hostmem.NewDevice(), log: log, chunks: map[device.Mem]*chunk{}, places: region.NewMap[struct{}](nil)}
}

// A Link is the way from the host to one device.
type Link struct {
	host *Host
	dev  device.Device
}

// Link returns a new link to dev.
func (h *Host) Link(dev device.Device) *Link { return &Link{h, dev} }

// A Copy is some bytes that go between a chunk and a device.
type Copy struct {
	Chunk  device.Mem // nil for other memory, which is ignored
	Bytes  int64
	Pinned bool // set by Begin
}

func (c *Copy) counts() bool { return c.Chunk != nil && c.Chunk.Size() >= minChunk }

// Begin notes that copies are about to cross l, and keeps their chunks' pins as they
// are until End. With mayPin set it first pins those that have earned it.
func (l *Link) Begin(copies []Copy, mayPin bool) {
	h := l.host
	h.mu.Lock()
	defer h.mu.Unlock()
	for i := 0; mayPin && i < len(copies); i++ {
		if c := &copies[i]; c.counts() {
			l.pinIfDueLocked(c.Chunk)
		}
	}
	// All at once, so that a call that waits keeps no chunk from changing.
	for slices.ContainsFunc(copies, func(c Copy) bool { return c.counts() && h.chunkLocked(c.Chunk).busy }) {
		_ = h.changed.Wait(context.Background(), &h.mu) // only a context fails it
	}
	for i := range copies {
		if c := &copies[i]; c.counts() {
			ch := h.chunks[c.Chunk]
			u := ch.uses[l]
			ch.copies++
			if c.Pinned = u.pin != nil; mayPin {
				u.crossed += c.Bytes
				ch.uses[l] = u
			}
		}
	}
}

// End follows Begin, once the copies have ended.
func (l *Link) End(copies []Copy) {
	h := l.host
	h.mu.Lock()
	defer h.mu.Unlock()
	for i := range copies {
		if c := &copies[i]; c.counts() {
			ch := h.chunks[c.Chunk]
			if ch.copies--; ch.copies == 0 && ch.busy {
				h.changed.Fire()
			}
		}
	}
}

func (h *Host) chunkLocked(mem device.Mem) *chunk {
	if h.chunks[mem] == nil {
		h.chunks[mem] = &chunk{uses: map[*Link]use{}}
	}
	return h.chunks[mem]
}

// pinIfDueLocked waits for no copy: a chunk that has one is pinned another time. It unlocks
// the host meanwhile.
func (l *Link) pinIfDueLocked(mem device.Mem) {
	h, ch := l.host, l.host.chunkLocked(mem)
	u := ch.uses[l]
	if u.pin != nil || u.crossed>>u.refused < crossings*mem.Size() || ch.busy || ch.copies > 0 {
		return
	}
	ch.busy = true
	h.mu.Unlock()
	pin, err := l.dev.Pin(device.Pin{Host: hostmem.Bytes(mem)})
	if err != nil {
		h.log.Warn("pinning the host's cache failed; copies go on without it", "device", l.dev.Info().Name, "error", err)
		u = use{refused: u.refused + 1}
	} else {
		u.pin = pin
	}
	h.mu.Lock()
	ch.uses[l] = u
	h.doneLocked(ch)
}

func (h *Host) doneLocked(ch *chunk) {
	ch.busy = false
	h.changed.Fire()
}

// claimLocked makes ch busy, and waits for its copies. It unlocks h.mu meanwhile.
func (h *Host) claimLocked(ctx context.Context, ch *chunk) error {
	for ch.busy {
		if err := h.changed.Wait(ctx, &h.mu); err != nil {
			return err
		}
	}
	for ch.busy = true; ch.copies > 0; {
		if err := h.changed.Wait(ctx, &h.mu); err != nil {
			h.doneLocked(ch)
			return err
		}
	}
	return nil
}

// forgetLocked undoes what l has done with ch, which the caller has claimed. It unlocks the
// host meanwhile.
func (l *Link) forgetLocked(ch *chunk) {
	h, pin := l.host, ch.uses[l].pin
	if delete(ch.uses, l); pin == nil {
		return
	}
	h.mu.Unlock()
	err := pin.Unpin()
	if err != nil {
		h.log.Warn("unpinning the host's cache failed", "device", l.dev.Info().Name, "error", err)
	}
	h.mu.Lock()
	ch.stuck = ch.stuck || err != nil
}

// Unpin ends l's pins. Nobody may call l.Begin with mayPin meanwhile. It waits for other
// devices' copies too, since a driver may have let them share a pin.
func (l *Link) Unpin(ctx context.Context) error {
	h := l.host
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, ch := range slices.Collect(maps.Values(h.chunks)) {
		if ch.uses[l].pin == nil {
			delete(ch.uses, l)
			continue
		}
		if err := h.claimLocked(ctx, ch); err != nil {
			return err
		}
		l.forgetLocked(ch)
		h.doneLocked(ch)
	}
	return nil
}

// Alloc maps a chunk.
func (h *Host) Alloc(a device.Allocation) (device.Mem, error) {
	mem, err := h.Device.Alloc(a)
	if err == nil {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.places.Set(hostmem.Addresses(hostmem.Bytes(mem)), struct{}{})
	}
	return mem, err
}

// Overlaps reports whether any of the addresses lies in a chunk.
func (h *Host) Overlaps(addresses region.Range) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	for range h.places.Segments(addresses) {
		return true
	}
	return false
}

// Free unpins and frees a chunk.
func (h *Host) Free(mem device.Mem) error {
	h.mu.Lock()
	h.places.Delete(hostmem.Addresses(hostmem.Bytes(mem)))
	h.mu.Unlock()
	if h.unpin(mem) {
		return h.Device.Free(mem)
	}
	// The driver may still take these addresses for pinned, so nothing else may get them.
	hostmem.Release(hostmem.Bytes(mem))
	return nil
}

// unpin forgets a chunk, and reports whether no driver has it pinned any more.
func (h *Host) unpin(mem device.Mem) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	ch := h.chunks[mem]
	if ch == nil {
		return true
	}
	_ = h.claimLocked(context.Background(), ch) // only a context fails it
	for _, l := range slices.Collect(maps.Keys(ch.uses)) {
		l.forgetLocked(ch)
	}
	delete(h.chunks, mem)
	h.doneLocked(ch)
	return !ch.stuck
}
