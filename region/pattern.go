package region

import (
	"slices"
	"sort"
)

// A pattern is a strided view in canonical form, or a list of rows. Its offsets count from its
// lowest byte, so shifted shapes share it. It is immutable.
type pattern struct {
	width int64 // of a row
	size  int64 // distinct bytes
	ndims int   // dims in use; zero if the view folded to one range

	// The first stride exceeds width, strides ascend, and counts exceed one.
	dims [MaxDims]Dim

	// list holds the runs if dims interleave. Otherwise it is nil, and dims
	// give them by arithmetic.
	list []run

	// rows, unless it is nil, stands in for dims and list: see rows.go. ndims then says only whether
	// there are gaps.
	rows []int32

	aliased, nested bool // of the view before it was folded
}

type run struct {
	Range
	before int64 // bytes in earlier runs
}

// enumerate fills in list and size, and notes any aliasing that folding could
// not see.
func (p *pattern) enumerate(rows int64) {
	starts := make([]int64, 1, rows)
	for _, d := range p.dims[:p.ndims] {
		block := starts
		for i := int64(1); i < d.Count; i++ {
			for _, lo := range block {
				starts = append(starts, lo+i*d.Stride)
			}
		}
	}
	slices.Sort(starts)

	runs := 1
	for i, lo := range starts[1:] {
		if step := lo - starts[i]; step > p.width {
			runs++
		} else if step < p.width {
			p.aliased = true
		}
	}
	p.list = make([]run, 0, runs)
	cur := run{Range: Range{0, p.width}}
	for _, lo := range starts[1:] {
		if lo > cur.Hi {
			p.list = append(p.list, cur)
			cur.before += cur.Len()
			cur.Lo = lo
		}
		cur.Hi = lo + p.width
	}
	p.list = append(p.list, cur)
	p.size = cur.before + cur.Len()
}

// walk yields the runs, moved up by base.
func (p *pattern) walk(base int64, yield func(Range) bool) {
	if p.rows != nil {
		p.walkRows(base, yield)
		return
	}
	if p.list != nil {
		for _, r := range p.list {
			if !yield(Range{base + r.Lo, base + r.Hi}) {
				return
			}
		}
		return
	}
	// A run is held back for a step, because the last row of one block may
	// touch the first row of the next.
	var at [MaxDims]int64
	row, cur := base, Range{base, base + p.width}
	for {
		k := 0
		for ; k < p.ndims && at[k] == p.dims[k].Count-1; k++ {
			row -= at[k] * p.dims[k].Stride
			at[k] = 0
		}
		if k == p.ndims {
			yield(cur)
			return
		}
		at[k]++
		row += p.dims[k].Stride
		if row > cur.Hi {
			if !yield(cur) {
				return
			}
			cur.Lo = row
		}
		cur.Hi = row + p.width
	}
}

// below counts the bytes below off, which is within bounds.
func (p *pattern) below(off int64) int64 {
	if p.rows != nil {
		i := p.rowAfter(off)
		return int64(i)*p.width + max(off-p.startOf(i), 0)
	}
	if p.list != nil {
		r := p.find(off)
		return r.before + max(off-r.Lo, 0)
	}
	var rows int64
	for k := p.ndims - 1; k >= 0; k-- {
		d := p.dims[k]
		i := min(off/d.Stride, d.Count-1)
		off -= i * d.Stride
		rows = rows*d.Count + i
	}
	return rows*p.width + min(off, p.width)
}

// ceil returns the lowest byte at or above off, which is within bounds.
func (p *pattern) ceil(off int64) int64 {
	if p.rows != nil {
		return max(off, p.startOf(p.rowAfter(off)))
	}
	if p.list != nil {
		return max(off, p.find(off).Lo)
	}
	var row, nextRow int64
	for k := p.ndims - 1; k >= 0; k-- {
		d := p.dims[k]
		i := min((off-row)/d.Stride, d.Count-1)
		row += i * d.Stride
		if i < d.Count-1 {
			nextRow = row + d.Stride
		}
	}
	if off-row < p.width {
		return off
	}
	return nextRow
}

// find returns the first listed run that ends above off, which is within bounds.
func (p *pattern) find(off int64) run {
	return p.list[sort.Search(len(p.list), func(i int) bool { return p.list[i].Hi > off })]
}

// period returns a distance at which the pattern repeats within its bounds, or
// zero if none is known.
func (p *pattern) period() int64 {
	if p.list != nil || p.rows != nil {
		return 0
	}
	return p.dims[p.ndims-1].Stride
}

func (p *pattern) sameForm(q *pattern) bool {
	return p.width == q.width && slices.Equal(p.dims[:p.ndims], q.dims[:q.ndims]) && slices.Equal(p.rows, q.rows)
}
