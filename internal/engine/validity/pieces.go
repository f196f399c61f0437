package validity

import (
	"iter"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// pieces gives a Set to every byte below size.
//
// It is an interval map in which a piece is plain, with one set, or a band: whole rows
// of some pitch that all have the same sets in the same columns. So views that share a
// pitch cost the same for any number of rows, and parts of one buffer can have different
// pitches. A view over a band of an unrelated pitch goes row by row.
type pieces[R Replica] struct {
	size        int64
	byLo        *region.Map[piece[R]]
	cells       int   // columns of all bands
	lost, zeros int64 // bytes; the Map keeps count
	rows        codedRows[R]
}

type piece[R Replica] struct {
	set  Set[R]
	band *band[R]
}

// A band belongs to one piece, which starts and ends at multiples of pitch.
type band[R Replica] struct {
	pitch   int64
	columns *region.Map[Set[R]] // covers one row, in at least two segments
}

func newPieces[R Replica](size int64, all Set[R]) *pieces[R] {
	p := &pieces[R]{size: size, byLo: region.NewMap(func(a, b piece[R]) bool {
		return a.band == nil && b.band == nil && a.set.Equal(b.set)
	})}
	p.byLo.Set(region.Range{Hi: size}, piece[R]{set: all})
	return p
}

// sets yields the sets of some columns. Past the pitch, they repeat.
func (b *band[R]) sets(columns region.Range) iter.Seq2[region.Range, Set[R]] {
	return func(yield func(region.Range, Set[R]) bool) {
		for lo := columns.Lo - columns.Lo%b.pitch; lo < columns.Hi; lo += b.pitch {
			for at, s := range b.columns.Segments(region.Range{Lo: columns.Lo - lo, Hi: columns.Hi - lo}) {
				if !yield(region.Range{Lo: at.Lo + lo, Hi: at.Hi + lo}, s) {
					return
				}
			}
		}
	}
}

// A block is the same columns of some whole rows.
type block struct {
	rows, columns region.Range // rows is in bytes
	pitch         int64
}

func (b block) box() box.Box {
	if b.columns.Len() == b.pitch {
		return box.Row(b.rows)
	}
	return box.Box{Lo: b.rows.Lo + b.columns.Lo, Width: b.columns.Len(), Rows: b.rows.Len() / b.pitch, Pitch: b.pitch}
}

// A visitor is given the parts of a box that each lie in one piece.
type visitor[R Replica] struct {
	// One of these is called for each part, until one returns false.
	run   func(region.Range, Set[R]) bool // in a plain piece
	block func(block, piece[R]) bool      // in a plain piece, or a band whose pitch divides its own

	gather bool // make a band of a row that is in several plain pieces
}

// walk looks each piece up afresh, so a visit may edit the map.
func (p *pieces[R]) walk(v *visitor[R], b box.Box) bool {
	if b.Rows == 1 || b.Width == b.Pitch {
		return p.walkRun(v, b.Bounds())
	}
	lo := b.Lo % b.Pitch
	rows := region.Range{Lo: b.Lo - lo, Hi: b.Lo - lo + b.Rows*b.Pitch}
	if !p.walkBlock(v, block{rows, region.Range{Lo: lo, Hi: min(lo+b.Width, b.Pitch)}, b.Pitch}) {
		return false
	}
	wrapped := region.Range{Hi: lo + b.Width - b.Pitch}
	return wrapped.Empty() || p.walkBlock(v, block{region.Range{Lo: rows.Lo + b.Pitch, Hi: rows.Hi + b.Pitch}, wrapped, b.Pitch})
}

func (p *pieces[R]) walkRun(v *visitor[R], r region.Range) bool {
	for !r.Empty() {
		at, in, _ := p.byLo.Get(r.Lo)
		var more bool
		part := at.Intersect(r)
		if in.band == nil {
			more = v.run(part, in.set)
		} else {
			pitch := in.band.pitch
			lo := r.Lo % pitch
			b := block{region.Range{Lo: r.Lo - lo, Hi: part.Hi - part.Hi%pitch}, region.Range{Hi: pitch}, pitch}
			if lo > 0 || b.rows.Empty() { // part of one row
				b.rows.Hi = b.rows.Lo + pitch
				part.Hi = min(part.Hi, b.rows.Hi)
				b.columns = region.Range{Lo: lo, Hi: lo + part.Len()}
			} else {
				part = b.rows
			}
			more = v.block(b, in)
		}
		if r.Lo = part.Hi; !more {
			return false
		}
	}
	return true
}

func (p *pieces[R]) walkBlock(v *visitor[R], b block) bool {
	for !b.rows.Empty() {
		at, in, _ := p.byLo.Get(b.rows.Lo)
		var more bool
		part := b
		part.rows.Hi = min(b.rows.Hi, at.Hi-at.Hi%b.pitch)
		switch {
		case !part.rows.Empty() && (in.band == nil || b.pitch%in.band.pitch == 0 && b.pitch/in.band.pitch <= 4*part.rows.Len()/b.pitch):
			more = v.block(part, in)
		case in.band != nil && in.band.pitch%b.pitch == 0 && b.rows.Lo%in.band.pitch == 0 && part.rows.Len() >= in.band.pitch:
			part.rows.Hi -= part.rows.Hi % in.band.pitch
			more = p.walkWider(v, part, in.band.pitch)
		default:
			part.rows.Hi = b.rows.Lo + b.pitch
			if v.gather && p.gatherRow(part.rows) {
				continue
			}
			more = p.walkRun(v, part.box().Bounds())
		}
		if b.rows.Lo = part.rows.Hi; !more {
			return false
		}
	}
	return true
}

// walkWider walks b as blocks of a multiple of its pitch.
func (p *pieces[R]) walkWider(v *visitor[R], b block, pitch int64) bool {
	for c := b.columns; c.Lo < pitch; c.Lo, c.Hi = c.Lo+b.pitch, c.Hi+b.pitch {
		if !p.walkBlock(v, block{b.rows, c, pitch}) {
			return false
		}
	}
	return true
}

// eachPiece is each for what the pieces say of b, which is not listed.
func (p *pieces[R]) eachPiece(b box.Box, visit func(box.Box, Set[R]) bool) bool {
	if b.Rows == 1 { // most often, a range lies in one plain piece
		if at, in, _ := p.byLo.Get(b.Lo); in.band == nil && at.Hi >= b.Lo+b.Width {
			return visit(b, in.set)
		}
	}
	var v visitor[R]
	v.run = func(r region.Range, s Set[R]) bool { return visit(box.Row(r), s) }
	v.block = func(b block, in piece[R]) bool {
		if in.band == nil {
			return visit(b.box(), in.set)
		}
		for columns, s := range in.band.sets(b.columns) {
			if !visit(block{b.rows, columns, b.pitch}.box(), s) {
				return false
			}
		}
		return true
	}
	return p.walk(&v, b)
}

// put gives s to every byte of b, which is not listed, in the pieces.
func (p *pieces[R]) put(b box.Box, s Set[R]) {
	if p.cells == 0 && b.Rows == 1 { // there is no band to look out for
		p.byLo.Set(b.Bounds(), piece[R]{set: s})
		return
	}
	v := visitor[R]{gather: true}
	v.run = func(r region.Range, _ Set[R]) bool {
		p.byLo.Set(r, piece[R]{set: s})
		return true
	}
	v.block = func(b block, in piece[R]) bool {
		own := p.isolate(b, in)
		p.cells -= own.columns.Len()
		own.columns.Set(b.columns, s)
		p.cells += own.columns.Len()
		p.tidy(b, own)
		return true
	}
	p.walk(&v, b)
}

// newBand makes a band of rows, with the given sets.
func (p *pieces[R]) newBand(rows region.Range, pitch int64, sets func(func(region.Range, Set[R]) bool)) *band[R] {
	b := &band[R]{pitch, region.NewMap(Set[R].Equal)}
	for columns, s := range sets {
		b.columns.Set(columns, s)
	}
	p.cells += b.columns.Len()
	p.byLo.Set(rows, piece[R]{band: b})
	return b
}

// isolate returns a band of exactly b's rows, which lie in the piece in.
func (p *pieces[R]) isolate(b block, in piece[R]) *band[R] {
	row := region.Range{Hi: b.pitch}
	if in.band == nil {
		return p.newBand(b.rows, b.pitch, func(yield func(region.Range, Set[R]) bool) { yield(row, in.set) })
	}
	at, _, _ := p.byLo.Get(b.rows.Lo)
	for _, rest := range [...]region.Range{{Lo: at.Lo, Hi: b.rows.Lo}, {Lo: b.rows.Hi, Hi: at.Hi}} {
		if !rest.Empty() {
			p.newBand(rest, in.band.pitch, in.band.columns.Segments(row))
		}
	}
	if in.band.pitch != b.pitch {
		p.cells -= in.band.columns.Len()
		return p.newBand(b.rows, b.pitch, in.band.sets(row))
	}
	return in.band
}

// gatherRow makes a band of a row that is in several plain pieces, and reports whether
// it could. Left as it is, the row would keep the bands around it from merging.
func (p *pieces[R]) gatherRow(row region.Range) bool {
	if row.Hi > p.size {
		return false
	}
	for _, o := range p.byLo.Segments(row) {
		if o.band != nil {
			return false
		}
	}
	p.newBand(row, row.Len(), func(yield func(region.Range, Set[R]) bool) {
		for at, o := range p.byLo.Segments(row) {
			yield(region.Range{Lo: at.Lo - row.Lo, Hi: at.Hi - row.Lo}, o.set)
		}
	})
	return true
}

// tidy follows an edit of b, whose rows are the band own. It makes the band plain, or
// merges it with its neighbours, if it can.
func (p *pieces[R]) tidy(b block, own *band[R]) {
	if own.columns.Len() == 1 {
		_, s, _ := own.columns.Get(0)
		p.cells--
		p.byLo.Set(b.rows, piece[R]{set: s})
		return
	}
	rows := b.rows
	for grown := true; grown; {
		above, below := p.alike(own, rows.Lo-b.pitch, b.columns), p.alike(own, rows.Hi, b.columns)
		rows, grown = rows.Hull(above).Hull(below), !above.Empty() || !below.Empty()
	}
	if rows != b.rows {
		p.byLo.Set(rows, piece[R]{band: own})
	}
}

// alike returns the rows around the one at lo that own can take over, if any. The
// columns just edited are compared first, as they are the likeliest to differ.
func (p *pieces[R]) alike(own *band[R], lo int64, edited region.Range) region.Range {
	if lo < 0 || lo+own.pitch > p.size {
		return region.Range{}
	}
	row := region.Range{Lo: lo, Hi: lo + own.pitch}
	at, o, _ := p.byLo.Get(lo)
	if o.band == nil && !at.Contains(row) {
		for part, o := range p.byLo.Segments(row) {
			if o.band != nil || !own.has(region.Range{Lo: part.Lo - lo, Hi: part.Hi - lo}, o.set) {
				return region.Range{}
			}
		}
		return row
	}
	if o.band == nil || !own.matches(o.band, edited) || !own.matches(o.band, region.Range{Hi: own.pitch}) {
		return region.Range{}
	}
	p.cells -= o.band.columns.Len()
	return at
}

func (b *band[R]) has(columns region.Range, s Set[R]) bool {
	at, own, _ := b.columns.Get(columns.Lo)
	return at.Contains(columns) && own.Equal(s)
}

func (b *band[R]) matches(o *band[R], columns region.Range) bool {
	if b.pitch != o.pitch || b.columns.Len() != o.columns.Len() {
		return false
	}
	for at, s := range b.columns.Segments(columns) {
		if !o.has(at, s) {
			return false
		}
	}
	return true
}
