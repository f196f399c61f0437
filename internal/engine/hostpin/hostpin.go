// Package hostpin pins the chunks of the host's pool that cross a link again and again, so that
// their copies need no staging and none of the host's cores.
//
// Host.mu guards what is known of the chunks. It is never held during a call of a driver: a
// chunk is marked busy instead.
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
		if c := &copies[i]; c.counts() && l.dueLocked(c.Chunk) {
			ch := h.chunks[c.Chunk]
			u := ch.uses[l]
			ch.busy = true
			h.mu.Unlock()
			u = l.pin(c.Chunk, u)
			h.mu.Lock()
			ch.uses[l] = u
			h.doneLocked(ch)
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

// dueLocked reports whether to pin mem now. A chunk with a copy under way is pinned another time.
func (l *Link) dueLocked(mem device.Mem) bool {
	ch := l.host.chunkLocked(mem)
	u := ch.uses[l]
	return u.pin == nil && u.crossed>>u.refused >= crossings*mem.Size() && !ch.busy && ch.copies == 0
}

// pin asks the driver to pin mem, and returns what becomes of u.
func (l *Link) pin(mem device.Mem, u use) use {
	pin, err := l.dev.Pin(device.Pin{Host: hostmem.Bytes(mem)})
	if err != nil {
		l.host.log.Warn("pinning the host's cache failed; copies go on without it", "device", l.dev.Info().Name, "error", err)
		return use{refused: u.refused + 1}
	}
	u.pin = pin
	return u
}

func (h *Host) doneLocked(ch *chunk) {
	ch.busy = false
	h.changed.Fire()
}

// Unpin ends l's pins. Nobody may call l.Begin with mayPin meanwhile. It waits for other
// devices' copies too, since a driver may have let them share a pin.
func (l *Link) Unpin(ctx context.Context) error {
	h := l.host
	h.mu.Lock()
	var pinned []device.Mem
	for mem, ch := range h.chunks {
		if ch.uses[l].pin == nil {
			delete(ch.uses, l)
		} else {
			pinned = append(pinned, mem)
		}
	}
	h.mu.Unlock()
	for _, mem := range pinned {
		if _, err := h.forget(ctx, mem, l); err != nil {
			return err
		}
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
	if stuck, _ := h.forget(context.Background(), mem, nil); !stuck { // only a context fails it
		return h.Device.Free(mem)
	}
	// The driver may still take these addresses for pinned, so nothing else may get them.
	hostmem.Release(hostmem.Bytes(mem))
	return nil
}

// forget waits for a chunk's copies, and undoes what one link has done with it. With no link it
// forgets the chunk altogether. It reports whether a driver has ever refused to unpin it.
func (h *Host) forget(ctx context.Context, mem device.Mem, only *Link) (stuck bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	ch := h.chunks[mem]
	if ch == nil || only != nil && ch.uses[only].pin == nil {
		return false, nil
	}
	for ch.busy {
		if err := h.changed.Wait(ctx, &h.mu); err != nil {
			return false, err
		}
	}
	defer h.doneLocked(ch)
	for ch.busy = true; ch.copies > 0; {
		if err := h.changed.Wait(ctx, &h.mu); err != nil {
			return false, err
		}
	}
	links := []*Link{only}
	if only == nil {
		links = slices.Collect(maps.Keys(ch.uses))
		defer delete(h.chunks, mem)
	}
	for _, l := range links {
		pin := ch.uses[l].pin
		if delete(ch.uses, l); pin == nil {
			continue
		}
		h.mu.Unlock()
		err := pin.Unpin()
		if err != nil {
			h.log.Warn("unpinning the host's cache failed", "device", l.dev.Info().Name, "error", err)
		}
		h.mu.Lock()
		ch.stuck = ch.stuck || err != nil
	}
	return ch.stuck, nil
}
