package coherence

import (
	"cmp"
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// A group is the parts of a request that have to lie in one replica: one part,
// or several that are the same or that overlap a write.
type group struct {
	parts    []*Part      // nil once another group has absorbed it
	shape    region.Shape // the least that a new replica would keep
	anchor   *Part        // a part that needs alignment, if any does
	async    bool         // every part is
	anyPitch bool         // it is packed, and may lie at the pitch of a wider replica
	seats    *seatSearch  // nil unless it is rows that could lie in a table
	asked    uint8        // how many of the two ways to a larger replica it has asked the room for: in place, and elsewhere
	appends  bool         // it has extended a replica by its bytes

	// The result of one attempt.
	replica   *Replica // counted in its refs, until the request is granted
	mandatory bool     // replica is the host or a held one
	planned   bool     // replica is new, and this group allocates it
	passes    bool     // it takes room ahead of a call that waits for some
	piledUp   bool     // replica is new, and its buffer has too many on the device
	growth    *growth  // set if replica is new, and takes over from one that was outgrown
}

func (g *group) first() *Part { return g.parts[0] }

// Place implements box.Item.
func (p *Part) Place() (region.Shape, uint64) { return p.Shape, uint64(p.index) + 1 }

// byPlace orders parts by buffer and lowest byte, and brings equal ones together.
func byPlace(a, b *Part) int {
	if a.State != b.State {
		return cmp.Compare(a.State.buf.ID, b.State.buf.ID)
	}
	if x, y := a.Shape.Bounds(), b.Shape.Bounds(); x.Lo != y.Lo {
		return cmp.Compare(x.Lo, y.Lo)
	} else if x.Hi != y.Hi {
		return cmp.Compare(y.Hi, x.Hi)
	}
	return cmp.Or(BySerial(a.mem, b.mem), cmp.Compare(a.layout, b.layout), cmp.Compare(a.at.lo, b.at.lo), cmp.Compare(b.flags&Writes, a.flags&Writes))
}

func (q *Request) formGroups() error {
	q.groupStore = slices.Grow(q.groupStore, len(q.Parts))[:len(q.Parts)]
	groups := q.groupStore
	for i, p := range q.Parts {
		groups[i].parts, p.group = q.Parts[i:i+1:i+1], &groups[i]
	}
	for rest := q.Parts; len(rest) > 0; {
		n, end := 1, rest[0].Shape.Bounds().Hi
		for ; n < len(rest) && rest[n].State == rest[0].State && rest[n].Shape.Bounds().Lo < end; n++ {
			end = max(end, rest[n].Shape.Bounds().Hi)
		}
		if n > 1 {
			if err := joinOverlaps(rest[:n]); err != nil {
				return err
			}
		}
		rest = rest[n:]
	}
	for rest := q.Parts; len(rest) > 1; {
		n := 1
		for n < len(rest) && rest[n].State == rest[0].State {
			n++
		}
		joinRows(seatable(rest[:n]))
		rest = rest[n:]
	}
	q.groups = slices.Grow(q.groups, len(groups))
	for i := range groups {
		if g := &groups[i]; g.parts != nil {
			if err := g.lay(); err != nil {
				return err
			}
			q.groups = append(q.groups, g)
		}
	}
	largestFirst := func(a, b *group) int { return cmp.Compare(b.shape.Size(), a.shape.Size()) }
	if !slices.IsSortedFunc(q.groups, largestFirst) {
		slices.SortStableFunc(q.groups, largestFirst)
	}
	return nil
}

// seatable returns the first part of each group among parts that has nothing but rows of one width. Any other
// group lies in a range, which would have to reach all the rows that joined it.
func seatable(parts []*Part) (firsts []*Part) {
	for _, p := range parts {
		l := p.src.list()
		differs := func(o *Part) bool { return o.src.list() == nil || o.src.list().width != l.width }
		if l != nil && p == p.group.first() && !slices.ContainsFunc(p.group.parts, differs) {
			firsts = append(firsts, p)
		}
	}
	return firsts
}

// joinOverlaps merges the groups of those among parts, which are of one buffer and in
// order, that are the same or that overlap a write.
func joinOverlaps(parts []*Part) error {
	var readers, writers box.Index[*Part]
	anyWrite := slices.ContainsFunc(parts, (*Part).writes)
	for i, p := range parts {
		if i > 0 && p.grantKey == parts[i-1].grantKey && p.src.view.equal(parts[i-1].src.view) {
			p.group.merge(parts[i-1].group) // a write among them came first, and stands for all
			continue
		}
		if !anyWrite {
			continue
		}
		own := &readers
		if p.writes() {
			own = &writers
			if err := joinWith(p, &readers); err != nil {
				return err
			}
		}
		if err := joinWith(p, &writers); err != nil {
			return err
		}
		own.Add(p)
	}
	return nil
}

// joinWith merges p's group with those of the parts in index that overlap it. Of the plain
// ranges among them it leaves only the one that reaches furthest: they are one group now,
// and a later part that overlaps any overlaps that one.
func joinWith(p *Part, index *box.Index[*Part]) error {
	var furthest *Part
	for _, o := range slices.Collect(index.Overlapping(p.Shape)) {
		if p.mem != o.mem {
			return fault.New(fault.ErrOverlap, "a set takes %s on %q and %s on %q, and writes to them", o, o.mem, p, p.mem)
		}
		if p.group.merge(o.group); !o.Shape.IsContiguous() {
			continue
		}
		if furthest == nil || o.Shape.Bounds().Hi > furthest.Shape.Bounds().Hi {
			furthest, o = o, furthest
		}
		if o != nil {
			index.Remove(o)
		}
	}
	return nil
}

// merge makes one group of g and o, and returns it.
func (g *group) merge(o *group) *group {
	if len(g.parts) < len(o.parts) {
		g, o = o, g
	}
	if g != o {
		for _, p := range o.parts {
			p.group = g
		}
		g.parts, o.parts = append(g.parts, o.parts...), nil
	}
	return g
}

// MergeReads joins the groups on m that would take less room in one replica, and
// reports whether there were any. It is the last resort, as one replica for two
// reads may need bytes copied that two would not.
func (q *Request) MergeReads(m *Memory) bool {
	if q.merged {
		return false
	}
	q.merged = true
	q.lock()
	defer q.unlock()
	var open []*group // those that reach the bytes at hand
	for _, g := range slices.SortedFunc(slices.Values(q.groups), func(a, b *group) int {
		return cmp.Or(cmp.Compare(a.first().State.buf.ID, b.first().State.buf.ID), cmp.Compare(a.shape.Bounds().Lo, b.shape.Bounds().Lo))
	}) {
		st, bounds := g.first().State, g.shape.Bounds()
		if g.first().mem != m || g.seats != nil || g.atHome() || st.heldOnLocked(m, bounds) != nil {
			continue
		}
		open = slices.DeleteFunc(open, func(o *group) bool { return o.first().State != st || o.shape.Bounds().Hi <= bounds.Lo })
		if i := slices.IndexFunc(open, g.canJoin); i >= 0 {
			open[i] = open[i].mergeLaid(g)
		} else {
			open = append(open, g)
		}
	}
	before := len(q.groups)
	q.groups = slices.DeleteFunc(q.groups, func(g *group) bool { return g.parts == nil })
	return len(q.groups) < before
}

// mergeLaid is merge for groups that have their layouts, and that canJoin.
func (g *group) mergeLaid(o *group) *group {
	both := group{shape: g.shape, anchor: cmp.Or(g.anchor, o.anchor), async: g.async && o.async, anyPitch: g.anyPitch && o.anyPitch}
	if both.shape.IsContiguous() {
		both.shape = region.Contiguous(g.shape.Bounds().Hull(o.shape.Bounds()))
	}
	g = g.merge(o)
	both.parts = g.parts
	*g = both
	return g
}

func (g *group) canJoin(o *group) bool {
	m, hull := g.first().mem, region.Contiguous(g.shape.Bounds().Hull(o.shape.Bounds()))
	switch {
	case !g.shape.IsContiguous() || !o.shape.IsContiguous():
		return g.shape.Equal(o.shape)
	case g.anchor != nil && o.anchor != nil && g.padIn(hull) != o.padIn(hull):
		return false
	}
	return max(g.padIn(hull), o.padIn(hull))+hull.Size() <= m.Info.MaxAlloc
}

// lay decides the layout of a replica for g.
func (g *group) lay() error {
	first := g.first()
	g.async = !slices.ContainsFunc(g.parts, func(p *Part) bool { return p.flags&Async == 0 })
	if first.mem == first.State.home.memory && !first.mem.IsDevice() || g.layRows() {
		return nil
	}
	var hull region.Range
	onDevice := first.mem.IsDevice() // the host keeps a view's gaps, and needs no alignment
	pack := onDevice && first.Shape.Nested()
	for _, p := range g.parts {
		hull = hull.Hull(p.Shape.Bounds())
		pack = pack && p.flags&packed != 0 && p.src.list() == nil && (p == first || p.Shape.Nested() && p.Shape.Equal(first.Shape))
		if p.flags&Unaligned != 0 || !onDevice {
			continue
		}
		g.anchor = cmp.Or(g.anchor, p)
		if align := p.mem.Info.Align; (p.Shape.Bounds().Lo-g.anchor.Shape.Bounds().Lo)%align != 0 {
			return fault.New(fault.ErrAlignment, "%s and %s overlap a write, so they share an allocation, but %q aligns to %d B",
				g.anchor, p, p.mem, align)
		}
	}
	if g.shape = region.Contiguous(hull); pack {
		g.shape, g.anyPitch = first.Shape, g.anchor == nil
	}
	return nil
}

// padIn returns how far into its block a replica of s has to start for g to be aligned.
func (g *group) padIn(s region.Shape) int64 {
	if g.anchor == nil {
		return 0
	}
	return -s.Rank(g.anchor.Shape.Bounds().Lo) & (g.anchor.mem.Info.Align - 1)
}

// size returns the least that a block for g takes.
func (g *group) size() int64 { return g.padIn(g.shape) + g.shape.Size() }
