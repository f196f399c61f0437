package validity

import (
	"math"
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// Two pieces for each of a million scattered rows would take 150 MB, and half a second. So a row that
// is changed through a listed box gets a code for its set instead, which hides whatever the pieces
// say of its bytes. It loses the code once they say the same, or when only part of it changes.

// codedRows are the rows that have a code. All have one width: the first that is used.
type codedRows[R Replica] struct {
	rowList
	width int64
	count int
	sets  []codedSet[R] // by code
}

type codedSet[R Replica] struct {
	set  Set[R]
	rows int // with none, the code is free
}

func (x *codedRows[R]) bytesOf(row int32) region.Range {
	return region.Range{Lo: int64(row) * x.width, Hi: (int64(row) + 1) * x.width}
}

// from returns a cursor at the first row that ends above off.
func (x *codedRows[R]) from(off int64) cursor {
	c := cursor{list: &x.rowList}
	c.seekWide(off / x.width)
	return c
}

// hides reports whether r has a byte of a row with a code.
func (x *codedRows[R]) hides(r region.Range) bool {
	if x.count == 0 {
		return false
	}
	c := x.from(r.Lo)
	return !c.ended() && x.bytesOf(c.row()).Lo < r.Hi
}

// takes reports whether b is rows that can have codes.
func (x *codedRows[R]) takes(b box.Box) bool {
	return b.List() != nil && (x.count == 0 || x.width == b.Width)
}

// codeOf returns the code for s, unless all are taken.
func (x *codedRows[R]) codeOf(s Set[R]) (code uint8, ok bool) {
	i := slices.IndexFunc(x.sets, func(c codedSet[R]) bool { return c.rows > 0 && c.set.Equal(s) })
	if i < 0 {
		i = slices.IndexFunc(x.sets, func(c codedSet[R]) bool { return c.rows == 0 })
	}
	if i < 0 && len(x.sets) <= math.MaxUint8 {
		i, x.sets = len(x.sets), append(x.sets, codedSet[R]{})
	}
	return uint8(i), i >= 0
}

// uncount takes n rows off a code.
func (x *codedRows[R]) uncount(code uint8, n int) {
	x.count -= n
	if x.sets[code].rows -= n; x.sets[code].rows == 0 {
		x.sets[code].set = Set[R]{} // or it would keep its replicas alive
	}
}

// divide gives the parts of b that hide no row to plain, and its other runs to run.
func (x *codedRows[R]) divide(b box.Box, plain func(box.Box) bool, run func(region.Range) bool) bool {
	switch {
	case b.Rows == 1 && b.List() != nil:
		return x.divide(box.Row(b.Bounds()), plain, run)
	case b.List() == nil && !x.hides(b.Bounds()):
		return plain(b)
	case b.Rows == 1:
		return run(b.Bounds())
	}
	low, high := b.Cut(b.Size() / 2)
	return x.divide(low, plain, run) && x.divide(high, plain, run)
}

// A rowWalk visits the parts of one box, in the order of their bytes, except that it keeps whole
// rows back to list those of each set together.
type rowWalk[R Replica] struct {
	p      *pieces[R]
	width  int64
	groups []rowGroup[R]
	latest *rowGroup[R]

	// The piece that was looked up last.
	at      region.Range
	in      piece[R]
	rowsEnd int64 // the first row that ends past it
}

// A visitFunc is passed along, since in a field it would escape to the heap, and all its callers' variables too.
type visitFunc[R Replica] = func(box.Box, Set[R]) bool

type rowGroup[R Replica] struct {
	set  Set[R]
	rows []int32
}

// maxGroups keeps the search for a row's group short.
const maxGroups = 16

// groupOf returns nil if a visit has ended the walk.
func (w *rowWalk[R]) groupOf(s Set[R], visit visitFunc[R]) *rowGroup[R] {
	if w.latest != nil && w.latest.set == s {
		return w.latest
	}
	i := slices.IndexFunc(w.groups, func(g rowGroup[R]) bool { return g.set == s })
	if i < 0 {
		if len(w.groups) == maxGroups && !w.flush(visit) {
			return nil
		}
		i, w.groups = len(w.groups), append(w.groups, rowGroup[R]{set: s})
	}
	w.latest = &w.groups[i]
	return w.latest
}

func (w *rowWalk[R]) flush(visit visitFunc[R]) bool {
	for _, g := range w.groups {
		if !visit(box.OfRows(w.width, g.rows), g.set) {
			return false
		}
	}
	w.groups, w.latest = w.groups[:0], nil
	return true
}

// plainSet returns what the pieces say of r, if it lies in a plain one.
func (w *rowWalk[R]) plainSet(r region.Range) (Set[R], bool) {
	if r.Lo < w.at.Lo || r.Lo >= w.at.Hi {
		w.at, w.in, _ = w.p.byLo.Get(r.Lo)
		w.rowsEnd = w.at.Hi / max(1, w.width)
	}
	return w.in.set, w.in.band == nil && r.Hi <= w.at.Hi
}

// gap visits bytes that hide no row.
func (w *rowWalk[R]) gap(r region.Range, visit visitFunc[R]) bool {
	if r.Empty() {
		return true
	}
	if s, ok := w.plainSet(r); ok {
		return visit(box.Row(r), s)
	}
	return w.p.eachPiece(box.Row(r), visit)
}

func (w *rowWalk[R]) run(r region.Range, visit visitFunc[R]) bool {
	x := &w.p.rows
	for c := x.from(r.Lo); !c.ended() && x.bytesOf(c.row()).Lo < r.Hi; c.next() {
		bytes, s := x.bytesOf(c.row()), x.sets[*c.code()].set
		if !w.gap(region.Range{Lo: r.Lo, Hi: max(r.Lo, bytes.Lo)}, visit) {
			return false
		}
		if !r.Contains(bytes) {
			if !visit(box.Row(r.Intersect(bytes)), s) {
				return false
			}
		} else if g := w.groupOf(s, visit); g != nil {
			g.rows = append(g.rows, c.row())
		} else {
			return false
		}
		r.Lo = min(r.Hi, bytes.Hi)
	}
	return w.gap(r, visit)
}

// list goes by stretches of rows that lie side by side in a leaf, or between two of its rows.
func (w *rowWalk[R]) list(rows []int32, visit visitFunc[R]) bool {
	x := &w.p.rows
	c := cursor{list: &x.rowList}
	var n int
	for i := 0; i < len(rows); i += n {
		bytes := region.Range{Lo: int64(rows[i]) * w.width, Hi: (int64(rows[i]) + 1) * w.width}
		var s Set[R]
		var whole bool
		if c.seek(rows[i]) {
			s, n = x.sets[*c.code()].set, c.matching(rows[i:])
			c.at += n - 1
		} else if s, whole = w.plainSet(bytes); whole {
			n = c.before(rows[i:], w.rowsEnd)
		} else {
			if n = 1; !w.gap(bytes, visit) {
				return false
			}
			continue
		}
		switch g := w.groupOf(s, visit); {
		case g == nil:
			return false
		case len(g.rows) == i: // it has all so far, so it needs no memory of its own
			g.rows = rows[: i+n : i+n]
		default:
			g.rows = append(g.rows, rows[i:i+n]...)
		}
	}
	return true
}

// each calls visit for each part of b that has one set, until it returns false. Only parts that
// the coded rows take are listed.
func (p *pieces[R]) each(b box.Box, visit func(box.Box, Set[R]) bool) bool {
	if p.rows.count == 0 && b.List() == nil {
		return p.eachPiece(b, visit)
	}
	w := rowWalk[R]{p: p, width: p.rows.width}
	if p.rows.takes(b) {
		w.width = b.Width
		return w.list(b.List(), visit) && w.flush(visit)
	}
	plain, run := func(b box.Box) bool { return p.eachPiece(b, visit) }, func(r region.Range) bool { return w.run(r, visit) }
	return p.rows.divide(b, plain, run) && w.flush(visit)
}

// uncodeEdges gives the rows that b has only part of back to the pieces.
func (p *pieces[R]) uncodeEdges(b box.Box) {
	x := &p.rows
	x.divide(b, func(box.Box) bool { return true }, func(r region.Range) bool {
		for _, off := range [...]int64{r.Lo, r.Hi} {
			if c := x.from(off); !c.ended() && x.bytesOf(c.row()).Lo < off {
				p.put(box.Row(x.bytesOf(c.row())), x.sets[*c.code()].set)
				x.uncount(*c.code(), 1)
				c.remove(1)
			}
		}
		return true
	})
}

// putRows gives s to a box that the coded rows take.
func (p *pieces[R]) putRows(b box.Box, s Set[R]) {
	x := &p.rows
	x.width = b.Width
	code, hasCode := x.codeOf(s)
	c, under := cursor{list: &x.rowList}, rowWalk[R]{p: p, width: x.width}
	for rows := b.List(); len(rows) > 0; {
		n, had := 1, c.seek(rows[0])
		hidden, plain := under.plainSet(x.bytesOf(rows[0]))
		same := plain && hidden.Equal(s)
		switch {
		case !same && (!hasCode || under.at.Len() <= x.width): // a code would leave small pieces behind for good
			p.put(box.Row(x.bytesOf(rows[0])), s)
			same, under.at = true, region.Range{}
		case plain && had:
			for n = c.matching(rows); int64(rows[n-1]) >= under.rowsEnd; {
				n--
			}
		case plain:
			n = c.before(rows, under.rowsEnd)
		}
		if had {
			x.uncount(*c.code(), n)
		}
		switch {
		case same && had:
			c.remove(n)
		case had:
			c.recode(n, code)
		case !same:
			n = c.insert(rows[:n], code)
		}
		if rows = rows[n:]; !same {
			x.count += n
			x.sets[code] = codedSet[R]{s, x.sets[code].rows + n}
		}
	}
}
