package alloc_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/alloc"
)

const kib = 1 << 10

// newPool returns a pool with a budget of 8 KiB, and blocks that are aligned to 1 KiB.
func newPool(t *testing.T) *alloc.Pool {
	t.Helper()
	dev := sim.New(sim.Config{Align: kib})
	p, err := alloc.New(dev, alloc.Config{Budget: 8 * kib})
	want(t, "New", err, nil)
	t.Cleanup(func() { want(t, "misuse of the driver", errors.Join(dev.Violations()...), nil) })
	return p
}

func get(t *testing.T, p *alloc.Pool, req alloc.Request) alloc.Block {
	t.Helper()
	b, err := p.Alloc(t.Context(), &req)
	want(t, "Alloc", err, nil)
	return b
}

// arena fills p with one chunk of four 2 KiB blocks, owned by 0 to 3, and frees some of them.
func arena(t *testing.T, p *alloc.Pool, free ...int) []alloc.Block {
	t.Helper()
	whole := get(t, p, alloc.Request{Size: 8 * kib, Divisible: true})
	blocks := whole.Split([]alloc.Piece{{Size: 2 * kib, Owner: 0}, {Size: 2 * kib, Owner: 1}, {Size: 2 * kib, Owner: 2}, {Size: 2 * kib, Owner: 3}})
	for _, i := range free {
		want(t, "Free", blocks[i].Free(), nil)
	}
	return blocks
}

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// A place is a block's offset, size and cost.
type place [3]int64

func placeOf(b alloc.Block) place { return place{b.Offset(), b.Size(), b.Cost()} }

// wantWhole frees the last blocks of p, and checks that nothing of its budget is lost.
func wantWhole(t *testing.T, p *alloc.Pool, blocks ...alloc.Block) {
	t.Helper()
	for _, b := range blocks {
		_ = b.Free() // some have ended already
	}
	s := p.Stats()
	want(t, "blocks and bytes left", [2]int64{s.Blocks, s.InUse}, [2]int64{})
	want(t, "Longest of an empty pool", p.Longest(), 8*kib)
	want(t, "Close", p.Close(t.Context()), nil)
	want(t, "allocated after Close", p.Stats().Allocated, 0)
}

func TestSplit(t *testing.T) {
	p := newPool(t)
	whole := get(t, p, alloc.Request{Size: 6 * kib, Divisible: true})
	blocks := whole.Split([]alloc.Piece{{Size: 1}, {Size: 3 * kib}, {Size: kib + 1}})
	for i, at := range []place{{0, 1, kib}, {kib, 3 * kib, 3 * kib}, {4 * kib, kib + 1, 2 * kib}} {
		want(t, "piece", placeOf(blocks[i]), at)
		want(t, "memory", blocks[i].Mem(), whole.Mem())
	}
	want(t, "Free of the whole", whole.Free(), alloc.ErrFreed)
	want(t, "blocks", p.Stats().Blocks, 3)
	want(t, "in use", p.Stats().InUse, 6*kib)
	wantWhole(t, p, blocks...)
}

func TestPass(t *testing.T) {
	p := newPool(t)
	blocks := arena(t, p)
	before := p.Stats()
	heir := blocks[1].Pass(2000, "heir")
	want(t, "heir", placeOf(heir), place{2 * kib, 2000, 2 * kib})
	want(t, "Free of the old block", blocks[1].Free(), alloc.ErrFreed)
	want(t, "stats", p.Stats(), before)

	scan := p.Scan(alloc.Demand{Block: alloc.Request{Size: kib}})
	scan.Offer(heir)
	want(t, "owner", scan.Victims()[0], "heir")
	wantWhole(t, p, append(blocks, heir)...)
}

func TestExtend(t *testing.T) {
	for name, c := range map[string]struct {
		free         []int // around block 1, which lies at 2 KiB
		before, size int64
		fixed, ok    bool
		at           place
		inUse        int64
	}{
		"within its slot": {size: 2000, ok: true, at: place{2 * kib, 2000, 2 * kib}, inUse: 8 * kib},
		"upwards":         {free: []int{2}, size: 2*kib + 1, ok: true, at: place{2 * kib, 2*kib + 1, 3 * kib}, inUse: 7 * kib},
		"downwards":       {free: []int{0}, before: kib, size: 3 * kib, ok: true, at: place{kib, 3 * kib, 3 * kib}, inUse: 7 * kib},
		"both ways":       {free: []int{0, 2}, before: 2 * kib, size: 6 * kib, ok: true, at: place{0, 6 * kib, 6 * kib}, inUse: 8 * kib},
		"into a block":    {free: []int{0}, size: 3 * kib, at: place{2 * kib, 2 * kib, 2 * kib}, inUse: 6 * kib},
		"past the gap":    {free: []int{2}, size: 5 * kib, at: place{2 * kib, 2 * kib, 2 * kib}, inUse: 6 * kib},
		"past the chunk":  {free: []int{0}, before: 3 * kib, size: 5 * kib, at: place{2 * kib, 2 * kib, 2 * kib}, inUse: 6 * kib},
		"fixed":           {free: []int{2}, fixed: true, size: 3 * kib, at: place{2 * kib, 2 * kib, 2 * kib}, inUse: 6 * kib},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPool(t)
			blocks := arena(t, p, c.free...)
			blocks[1].Fix(c.fixed)
			b, ok := blocks[1].Extend(c.before, c.size)
			want(t, "extended", ok, c.ok)
			want(t, "place", placeOf(b), c.at)
			want(t, "in use", p.Stats().InUse, c.inUse)
			wantWhole(t, p, append(blocks, b)...)
		})
	}
}

func TestPartAndShrink(t *testing.T) {
	for name, c := range map[string]struct {
		cut  func(alloc.Block) alloc.Block // of a block that fills the pool
		at   place
		next place // of a block that takes the longest gap
	}{
		"head":   {func(b alloc.Block) alloc.Block { return b.Part(0, kib+1) }, place{0, kib + 1, 2 * kib}, place{2 * kib, 6 * kib, 6 * kib}},
		"middle": {func(b alloc.Block) alloc.Block { return b.Part(kib, 3*kib) }, place{kib, 3 * kib, 3 * kib}, place{4 * kib, 4 * kib, 4 * kib}},
		"tail":   {func(b alloc.Block) alloc.Block { return b.Part(5*kib, 3*kib) }, place{5 * kib, 3 * kib, 3 * kib}, place{0, 5 * kib, 5 * kib}},
		"shrink": {func(b alloc.Block) alloc.Block { return b.Pass(10, "heir").Shrink() }, place{0, 10, kib}, place{kib, 7 * kib, 7 * kib}},
	} {
		t.Run(name, func(t *testing.T) {
			for _, inArena := range []bool{false, true} {
				p := newPool(t)
				whole := get(t, p, alloc.Request{Size: 8 * kib, Divisible: inArena, Owner: 0})
				part := c.cut(whole)
				want(t, "part", placeOf(part), c.at)
				want(t, "Free of the whole", whole.Free(), alloc.ErrFreed)
				next := get(t, p, alloc.Request{Size: p.Longest()})
				want(t, "next block", placeOf(next), c.next)
				want(t, "driver allocations", p.Stats().DriverAllocs, 1)
				wantWhole(t, p, part, next)
			}
		})
	}
}

func TestScan(t *testing.T) {
	for name, c := range map[string]struct {
		free, offer []int
		size, less  int64
		victims     []any
		lack        int64 // zero once the scan is done
	}{
		"room already":       {free: []int{1}, size: 2 * kib},
		"one block":          {offer: []int{2}, size: 2 * kib, victims: []any{2}},
		"too few bytes":      {offer: []int{0, 1}, size: 6 * kib, victims: []any{0, 1}, lack: 6 * kib},
		"bytes but no gap":   {offer: []int{0, 2}, size: 4 * kib, victims: []any{0, 2}, lack: 4 * kib},
		"beside a gap":       {free: []int{1}, offer: []int{2}, size: 4 * kib, victims: []any{2}},
		"spares the rest":    {offer: []int{0, 2, 3}, size: 4 * kib, victims: []any{2, 3}},
		"ignores the ended":  {free: []int{0}, offer: []int{0, 1}, size: 4 * kib, victims: []any{1}},
		"reserves the chunk": {free: []int{1, 2}, offer: []int{0, 3}, less: kib, victims: []any{0, 3}},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPool(t)
			blocks := arena(t, p, c.free...)
			scan := p.Scan(alloc.Demand{Block: alloc.Request{Size: c.size}, Less: c.less})
			for _, i := range c.offer {
				want(t, "done before an offer", scan.Done(), false)
				scan.Offer(blocks[i])
			}
			want(t, "done", scan.Done(), c.lack == 0)
			want(t, "lack", max(scan.Lack(), 0), c.lack)
			victims := scan.Victims()
			if !slices.Equal(victims, c.victims) {
				t.Fatalf("victims %v, want %v", victims, c.victims)
			}
			for _, v := range victims {
				want(t, "Free", blocks[v.(int)].Free(), nil)
			}
			err := p.Reserve(t.Context(), c.less)
			if c.size > 0 {
				_, err = p.Alloc(t.Context(), &alloc.Request{Size: c.size})
			}
			if c.lack == 0 {
				want(t, "the demand", err, nil)
			} else {
				want(t, "out of memory", errors.Is(err, device.ErrOutOfMemory), true)
			}
		})
	}
}

func TestKeepNeedsOneLiveBlockWithNoOwner(t *testing.T) {
	p := newPool(t)
	blocks := get(t, p, alloc.Request{Size: 8 * kib, Divisible: true}).
		Split([]alloc.Piece{{Size: 2 * kib}, {Size: 2 * kib}, {Size: 2 * kib, Owner: 2}, {Size: 2 * kib}})
	want(t, "Free", blocks[3].Free(), nil)
	mem, foreign := blocks[0].Mem(), get(t, newPool(t), alloc.Request{Size: kib}).Mem()
	for name, c := range map[string]struct {
		mem          device.Mem
		offset, size int64
		kept, ours   bool
	}{
		"a block":      {mem, 2 * kib, 2 * kib, true, true},
		"part of one":  {mem, 10, 10, true, true},
		"two blocks":   {mem, kib, 2 * kib, false, true},
		"an owned one": {mem, 4 * kib, kib, false, true},
		"a gap":        {mem, 6 * kib, kib, false, true},
		"another pool": {foreign, 0, kib, false, false},
	} {
		stop, ours := p.Keep(c.mem, c.offset, c.size)
		want(t, name, [2]bool{stop != nil, ours}, [2]bool{c.kept, c.ours})
		if stop != nil {
			want(t, "stop", stop(), nil)
		}
	}
	want(t, "blocks", p.Stats().Blocks, 3)
	wantWhole(t, p, blocks...)
}

func TestKeptBytesOutlastTheirBlock(t *testing.T) {
	p, freed := newPool(t), 0
	b := get(t, p, alloc.Request{Size: 8 * kib, Freed: func() { p.Stats(); freed++ }}) // Stats needs the pool unlocked
	first, _ := p.Keep(b.Mem(), 0, kib)
	second, _ := p.Keep(b.Mem(), kib, kib)
	want(t, "ForceFree", b.ForceFree(), nil)
	want(t, "calls of Freed", freed, 1)
	late, _ := p.Keep(b.Mem(), 0, kib)
	want(t, "kept after its end", late != nil, false)
	for _, stop := range []func() error{first, second} {
		want(t, "room while it is kept", p.Longest(), 0)
		want(t, "stop", stop(), nil)
	}
	want(t, "calls of Freed", freed, 1)
	wantWhole(t, p)
}

// Every miss of a full memory is refused once, frees a block and reuses it.
func TestAMissAllocatesOnlyItsError(t *testing.T) {
	p, req := newPool(t), alloc.Request{Size: 8 * kib}
	b, ctx := get(t, p, req), t.Context()
	want(t, "allocations of a refusal", testing.AllocsPerRun(100, func() { _, _ = p.Alloc(ctx, &req) }), 1)
	want(t, "allocations of a reuse", testing.AllocsPerRun(100, func() {
		_ = b.Free()
		b, _ = p.Alloc(ctx, &req)
	}), 0)
	want(t, "size", b.Size(), 8*kib)
}
