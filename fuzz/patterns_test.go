package fuzz

import "slices"

// Patterns are the runs of related accesses that real programs make, and that
// independent choices almost never do. The model and the crowd both play them.

// A scene is what a pattern is made from.
type scene struct {
	c      chooser
	host   *memory
	m, far *memory   // the device that most of it runs on, and another if there is one
	bufs   []*buffer // the first is its main one
	room   int64     // bytes that a set may take of m
}

// A pattern returns sets, to be acquired one after another.
type pattern func(scene) [][]*access

// elsewhere is mostly the scene's device.
func (s scene) elsewhere() *memory { return pick(s.c, s.m, s.m, s.m, s.m, s.far, s.host) }

func (b *buffer) allow(how mode) mode {
	if b.readOnly {
		return read
	}
	return how
}

// sweeping adds one row after another, upwards or downwards, and after each takes
// the latest width rows.
func (s scene) sweeping(width int) (sets [][]*access) {
	b, o, row := s.bufs[0], chooseOptions(s.c), pick(s.c, 64, 16, 128, 7, 33)
	rows := min(b.Len()/row, 6+s.c(20))
	base := s.c(b.Len()-rows*row+1) &^ pick(s.c, 127, 0)
	down, writer, how := s.c.oneIn(3), s.elsewhere(), pick(s.c, read, read, readWrite)
	add := func(m *memory, how mode, lo, hi int) {
		if down {
			lo, hi = rows-hi, rows-lo
		}
		sets = append(sets, []*access{plain(m, b, b.allow(how), base+lo*row, base+hi*row).with(o)})
	}
	for i, appends := 0, !s.c.oneIn(3); i < rows; i++ {
		if appends {
			add(writer, write, i, i+1)
		}
		add(s.m, how, max(0, i+1-width), i+1)
	}
	return sets
}

func growing(s scene) [][]*access { return s.sweeping(1 << 20) }
func sliding(s scene) [][]*access { return s.sweeping(2 + s.c(7)) }

// blocks takes Async ranges of one or two sizes, from all buffers, until it has turned the room
// over a few times. It comes back to some, and reads a few elsewhere.
func blocks(s scene) (sets [][]*access) {
	fit := pick(s.c, 2, 1, 3, 4)
	size := max(64, int(min(s.room, 2048))/fit&^63)
	other := pick(s.c, size, size, size/2, size/4, 2*size)
	for range 3*fit + s.c(6) {
		b, n := pick(s.c, s.bufs...), pick(s.c, size, size, other)
		n = min(n, b.Len())
		lo := s.c(b.Len()/n) * n
		a := plain(s.m, b, b.allow(pick(s.c, readWrite, read, write)), lo, lo+n)
		if s.c.oneIn(6) {
			a = plain(s.far, b, read, lo, lo+n)
		}
		sets = append(sets, []*access{a.with(options{async: true})})
	}
	return sets
}

// lookups goes through rows of the main buffer, many more than fit, beside ranges of others that take
// room from their table.
func lookups(s scene) (sets [][]*access) {
	b, width := s.bufs[0], pick(s.c, 16, 16, 5, 4)
	most := max(1, int(min(s.room, 1024))/width/pick(s.c, 2, 4, 8))
	for range 10 + s.c(20) {
		how := b.allow(pick(s.c, read, readWrite, write))
		set := []*access{someRows(s.c, s.elsewhere(), b, how, width, 1+s.c(most)).with(chooseOptions(s.c))}
		if other := pick(s.c, s.bufs...); other != b && s.c.oneIn(3) {
			set = append(set, plain(s.m, other, other.allow(readWrite), 0, 1+s.c(min(other.Len(), most*width))))
		}
		if !set[0].selfOverlaps() {
			sets = append(sets, set)
		}
	}
	return sets
}

// A box is h rows of w bytes, in a buffer seen as a matrix. If x+w is past the pitch,
// each of its rows wraps into the next row of the matrix.
type box struct{ pitch, x, y, w, h int }

func (s scene) matrix(size int) box {
	pitch := pick(s.c, 32, 64, 16, 50, 24)
	return box{pitch: pitch, w: pitch, h: size / pitch}
}

func (r box) part(c chooser) box {
	x, y := c(r.w)&^pick(c, 7, 0), c(r.h)&^pick(c, 3, 0)
	return box{r.pitch, r.x + x, r.y + y, 1 + c(r.w-x), 1 + c(r.h-y)}
}

func (r box) dims() (origin int, dims []dim) {
	return r.y*r.pitch + r.x, []dim{{r.h, r.pitch}, {r.w, 1}}
}

func (r box) on(m *memory, b *buffer, how mode) *access {
	origin, dims := r.dims()
	return viewed(m, b, b.allow(how), b.view(origin, dims), origin, dims)
}

// anyWay is r, or some of it, in one of the ways that a view can walk it.
func (r box) anyWay(c chooser, m *memory, b *buffer, how mode) *access {
	origin, dims := r.dims()
	switch c(10) {
	case 5: // bottom up
		origin, dims[0].stride = origin+(r.h-1)*r.pitch, -r.pitch
	case 6: // transposed
		dims[0], dims[1] = dims[1], dims[0]
	case 7: // every other row, or column
		d := &dims[c(2)]
		*d = dim{(d.count + 1) / 2, 2 * d.stride}
	case 8, 9: // a brick of a volume
		plane := min(r.h, 2+c(4))
		dims = []dim{{r.h / plane, plane * r.pitch}, {1 + c(plane), r.pitch}, dims[1]}
	}
	return viewed(m, b, b.allow(how), b.view(origin, dims), origin, dims)
}

// tiles mixes boxes of one pitch with shapes that are no boxes of it.
func tiles(s scene) (sets [][]*access) {
	b := s.bufs[0]
	all := s.matrix(b.Len())
	for range 8 + s.c(16) {
		r, m, how := all.part(s.c), s.elsewhere(), mode(s.c(3))
		switch s.c(10) {
		case 4, 5: // a column
			r.y, r.h, r.w = 0, all.h, min(r.w, 1+s.c(4))
		case 6: // wrapped
			r.x, r.w, r.h = all.w-1-s.c(4), 5+s.c(all.w-5), r.h-1
		case 7:
			r = s.matrix(b.Len()).part(s.c)
		case 8:
			sets = append(sets, []*access{chooseAccess(s.c, m, b)})
		}
		a := r.on(m, b, how)
		if r.h > 0 {
			a = r.anyWay(s.c, m, b, how)
		}
		sets = append(sets, []*access{a.with(chooseOptions(s.c))})
	}
	return sets
}

// halo has two devices each read a strip with its border from one buffer, and write
// the strip to another. Then the buffers swap.
func halo(s scene) (sets [][]*access) {
	src, dst := s.bufs[0], s.bufs[len(s.bufs)-1]
	all, border := s.matrix(min(src.Len(), dst.Len())), 1+s.c(2)
	o, cut := options{s.c.oneIn(2), !s.c.oneIn(4), !s.c.oneIn(4)}, all.w/2
	for range 2 + s.c(4) {
		for i, m := range []*memory{s.m, s.far} {
			own := box{all.pitch, i * cut, 0, cut, all.h}
			seen := box{all.pitch, i * (cut - border), 0, cut + border, all.h}
			in, out := seen.on(m, src, read).with(o), own.on(m, dst, write).with(o)
			if src == dst {
				sets = append(sets, []*access{in}, []*access{out})
			} else {
				sets = append(sets, []*access{in, out})
			}
		}
		src, dst = dst, src
	}
	return append(sets, []*access{all.on(s.host, src, read)})
}

// enclosed takes a tile or a range, and then views inside it that its replica can serve.
func enclosed(s scene) [][]*access {
	b := s.bufs[0]
	r := s.matrix(b.Len()).part(s.c)
	outer := r.on(s.m, b, mode(s.c(3))).with(options{packed: true})
	if s.c.oneIn(3) {
		outer = plain(s.m, b, outer.mode, outer.lo, outer.hi)
	}
	sets := [][]*access{{outer}}
	for range 4 + s.c(10) {
		o := options{s.c.oneIn(3), !s.c.oneIn(5), !s.c.oneIn(8)}
		set := []*access{r.part(s.c).anyWay(s.c, s.elsewhere(), b, mode(s.c(3))).with(o)}
		if s.c.oneIn(4) {
			set = append(set, r.part(s.c).anyWay(s.c, set[0].m, b, read).with(o))
		}
		if sets = append(sets, set); s.c.oneIn(5) {
			sets = append(sets, sets[s.c(len(sets))])
		}
	}
	return sets
}

// scattered is sets of up to 300 small rows, as many as there is room for.
func scattered(s scene) (sets [][]*access) {
	for range 2 + s.c(2) {
		o, width := chooseOptions(s.c), pick(s.c, 8, 16, 4, 13)
		bufs, m := s.bufs[:1+s.c(len(s.bufs))], s.elsewhere()
		align := s.m.dev.Info().Align
		if m.index == 0 && slices.ContainsFunc(bufs, func(b *buffer) bool { return b.onDisk }) {
			align = hostAlign
		}
		modes := pick(s.c, []mode{read}, []mode{write}, []mode{read, readWrite, write})
		// A row that overlaps a write shares its allocation, so both cannot be aligned.
		grid := width
		if (o.unaligned || modes[len(modes)-1] == read) && s.c.oneIn(2) {
			grid = 1
		}
		set := make([]*access, max(1, min(20+s.c(pick(s.c, 40, 281)), int(s.room/roundUp(int64(width), align)))))
		for i := range set {
			b := pick(s.c, bufs...)
			lo := s.c(b.Len()-width+1) / grid * grid
			if i > 0 && s.c.oneIn(10) {
				again := pick(s.c, set[:i]...)
				b, lo = again.b, again.lo
			}
			set[i] = plain(m, b, b.allow(pick(s.c, modes...)), lo, lo+width).with(o)
		}
		sets = append(sets, set)
	}
	return append(sets, sets[0])
}

// backlog is 20 to 60 asynchronous leases of one range and its parts, on devices.
func backlog(s scene) (sets [][]*access) {
	b, part := s.bufs[0], pick(s.c, 16, 4, 32)
	size := min(b.Len(), pick(s.c, 256, 512, 128))
	base := s.c(b.Len()-size+1) &^ 15
	n, style, roams := 20+s.c(41), s.c(4), s.c.oneIn(2)
	o := options{async: true, unaligned: s.c.oneIn(2)}
	for i := range n {
		m, how, whole := s.m, read, s.c.oneIn(2)
		if roams && s.c.oneIn(4) {
			m = s.far
		}
		switch style {
		case 0: // write a part, read the whole
			if whole = i%2 == 1; !whole {
				how = write
			}
		case 1: // many readers, then writers
			if i >= max(18, n*2/3) {
				how = pick(s.c, write, readWrite)
			}
		case 2: // many writers, then readers
			if whole = i >= n-3; !whole {
				how = pick(s.c, write, readWrite)
			}
		default:
			how = mode(s.c(3))
		}
		lo, hi := base, base+size
		if !whole {
			lo += s.c(size/part) * part
			hi = lo + part
		}
		sets = append(sets, []*access{plain(m, b, b.allow(how), lo, hi).with(o)})
	}
	return sets
}
