package tracker

import (
	"context"
	"errors"
	"math"
	"sync"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker/internal/hostpin"
	"github.com/residency/residency/tracker/internal/queue"
)

// A buffer whose home is the disk gets a replica on the host for a lease there, as on a device.
// This file makes those that no lease asks for: they keep bytes that leave a device, or that a
// device will read again, off the disk. They are made in the middle of a fetch or an eviction, so
// they wait for no lease and no event. Where there is no room for one, the disk serves.

// A coldness says which idle replicas may make room: those last used before a time on their
// memory's clock, and of at most a priority.
type coldness struct {
	takes    victimRule // onlyCold, or onlyIdle to ignore the time
	before   uint64
	priority int
}

var anyIdle = coldness{onlyIdle, math.MaxUint64, math.MaxInt}

// withIdleRoom calls take, and evicts cold replicas while that fails for lack of room. It may
// return an *alloc.FullError.
func (m *Memory) withIdleRoom(ctx context.Context, d alloc.Demand, cold coldness, take func() error) error {
	const tries = 4 // others may take what it frees
	for try := 0; ; try++ {
		m.beginChange()
		err := take()
		if m.endChange(nil, err == nil); try == tries || cold.before == 0 || !errors.As(err, new(*alloc.FullError)) {
			return err
		}
		s := victimSearch{m: m, q: &request{}, scan: m.pool.Scan(d), takes: cold.takes, coldAt: cold.before}
		if s.run(); !s.scan.Done() || s.priority > cold.priority {
			return err
		}
		if err := m.evictAll(ctx, s.victims(), eviction{forRoom: true, idle: true}); err != nil {
			return err
		}
	}
}

// onHostLocked returns a replica on the host that s can be copied to, with a ref, or nil. To make
// one it unlocks st.mu, and evicts only what was last used before a time.
func (st *state) onHostLocked(ctx context.Context, s region.Shape, before uint64) *replica {
	host := st.buf.t.host
	for r := range st.onLocked(host).replicas.Overlapping(byteAt(s.Bounds().Lo)) {
		if r.phase == live && !r.promised && r.shape.Covers(s) && !r.mayBeWrittenLocked(s) {
			r.refs++
			return r
		}
	}
	if !s.Nested() {
		s = region.Contiguous(s.Bounds())
	}
	if host.queue.Ahead(new(queue.Waiter)) != nil || !host.canFit(host.aligned(s.Size()), host.aligned(s.Size())) {
		return nil
	}
	// It is listed only once it has memory, so nobody waits for it.
	r, cold := st.newReplicaLocked(host, s, 0), coldness{onlyCold, before, st.priority}
	req := alloc.Request{Size: s.Size(), Owner: r}
	var block alloc.Block
	if st.unlocked(func() error {
		return host.withIdleRoom(ctx, alloc.Demand{Block: req}, cold, func() (err error) {
			block, err = host.pool.Alloc(ctx, &req)
			return err
		})
	}) != nil {
		return nil
	}
	if st.life.ending() { // its teardown may be past freeing replicas
		_ = st.unlocked(func() error { host.free(block); host.roomGrew(); return nil })
		return nil
	}
	r.refs++
	st.addReplicaLocked(r)
	budget := host.pool.Budget()
	host.mu.Lock()
	r.installLocked(block, budget)
	host.mu.Unlock()
	host.roomGrew() // for a search that saw the block taken, and no replica
	return r
}

// mayBeWrittenLocked reports whether a lease, held or pending, writes bytes of s in r.
func (r *replica) mayBeWrittenLocked(s region.Shape) bool {
	return r.pending != nil && r.pending.writes > 0 || r.st.writerInLocked(r, s, nil)
}

// hostOrHomeLocked is onHostLocked that falls back on the home.
func (st *state) hostOrHomeLocked(ctx context.Context, s region.Shape) *replica {
	if r := st.onHostLocked(ctx, s, math.MaxUint64); r != nil {
		return r
	}
	st.home.refs++
	return &st.home
}

// spillsToHost reports whether r's write-back tries the host before the home. That of a file
// does not, as its bytes have to reach the file anyway.
func (r *replica) spillsToHost() bool {
	return r.st.buf.onDisk && r.st.buf.owned && r.memory.isDevice()
}

// needsHostRoom reports whether r's write-back may have to evict from the host. Then it joins
// no batch, whose other moves that eviction could not wait for.
func (r *replica) needsHostRoom() bool { return r.spillsToHost() || r.st.buf.paysForPages() }

// writeBackLocked meets n, which is the write-back of one replica, or else brings it closer. It
// unlocks st.mu meanwhile.
func (st *state) writeBackLocked(ctx context.Context, n *need) error {
	if n.dst != &st.home || n.triedHost || !n.only.spillsToHost() {
		_, err := st.fetchLocked(ctx, n)
		return err
	}
	// Only once: making room on the host can drop other bytes of the replica, which would then
	// need room in turn.
	n.triedHost = true
	part := *n
	if n.shape.IsContiguous() {
		var dirty region.Range
		st.valid.Each(n.shape, func(b box.Box, c validSet) bool {
			if n.writeBack(c) {
				dirty = dirty.Hull(b.Bounds())
			}
			return true
		})
		part.shape = region.Contiguous(dirty)
	}
	part.dst = st.hostOrHomeLocked(ctx, part.shape)
	defer part.dst.unrefLocked()
	_, err := st.fetchLocked(ctx, &part)
	if part.dst != &st.home && (errors.Is(err, errWriter) || errors.Is(err, errLeased)) {
		return nil // the next try goes to the home
	}
	return err
}

// relayLocked brings to via the bytes of n that only another device has.
func (st *state) relayLocked(ctx context.Context, n *need, via *replica) error {
	first := need{shape: n.shape, dst: via, mode: reads, skipLost: true, turn: n.turn, wanted: func(c validSet) bool {
		src := nearest(c, n.dst.memory)
		return src != nil && distance(src.memory, n.dst.memory) >= throughHost
	}}
	_, err := st.fetchLocked(ctx, &first)
	return err
}

// cacheOnHostLocked keeps on the host what p is about to read from the disk, if that is worth
// it. It is not while the device has room, for the host should cache other bytes than the device.
// And it evicts only what has been idle since these bytes were last read, so a loop keeps
// a steady part. It unlocks the buffer meanwhile.
func (p *part) cacheOnHostLocked(ctx context.Context) {
	st, t := p.st, p.q.t
	if !st.buf.onDisk || !p.q.evicted || p.writes() || !p.mem.isDevice() {
		return
	}
	fromDisk := func(c validSet) bool { return c.Loss() == nil && nearest(c, p.mem) == &st.home }
	if 2*st.valid.Count(p.shape, fromDisk) < p.shape.Size() || st.movingLocked(p.shape) {
		return
	}
	t.host.mu.Lock()
	t.host.collectLocked()
	now := t.host.ranking.Now()
	t.host.mu.Unlock()
	if r := st.onHostLocked(ctx, p.shape, t.diskReads.swap(st.keyOf(p.shape), now)); r != nil {
		n := p.need()
		n.dst, n.wanted = r, fromDisk
		_, _ = st.fetchLocked(ctx, &n) // the fetch to the device meets any error again
		r.unrefLocked()
	}
}

// beginCachedCopies marks those parts of ops, which cross m's link, whose replica on the host is
// pinned. Unless it returns nil, the caller owes m.hostLink an End.
func (m *Memory) beginCachedCopies(ops []*copyOp, parts []transfer.Part) (copies []hostpin.Copy) {
	for i := 0; i < len(ops); i++ {
		r := ops[i].src
		if r.memory == m {
			r = ops[i].dst
		}
		if r.storage != nil {
			if copies == nil {
				copies = make([]hostpin.Copy, len(ops))
			}
			copies[i] = hostpin.Copy{Chunk: r.mem, Bytes: ops[i].box.Size()}
		}
	}
	if copies != nil {
		m.hostLink.Begin(copies, m.pinsHost && !m.life.ending())
	}
	for i := range copies {
		parts[i].Host.Pinned = parts[i].Host.Pinned || copies[i].Pinned
	}
	return copies
}

// A readHistory remembers when some ranges were last read from the disk, on the host's clock.
// A newer range takes the slot of an older one.
type readHistory struct {
	mu    sync.Mutex
	slots *[1 << 14]struct{ key, at uint64 } // guarded by mu; nil until needed
}

// swap notes a read, and returns the time of the one before, or zero.
func (h *readHistory) swap(key, now uint64) (before uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.slots == nil {
		h.slots = new([1 << 14]struct{ key, at uint64 })
	}
	slot := &h.slots[key%uint64(len(h.slots))]
	if slot.key == key {
		before = slot.at
	}
	slot.key, slot.at = key, now
	return before
}

// noteTiersLocked follows the start of c, for a buffer whose home is the disk. A copy between a
// device and a replica on the host is a use of that.
func (c *copyOp) noteTiersLocked() {
	used := c.dst
	switch {
	case c.src == nil:
		return
	case c.dst.memory.isDevice():
		used = c.src
	case !c.src.memory.isDevice():
		return
	}
	if host := used.memory; host.isHost() {
		host.mu.Lock()
		defer host.mu.Unlock()
		host.collectLocked()
		host.ranking.Acquired(&used.rank, 1)
	}
}
