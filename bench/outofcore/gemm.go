package main

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/residency/residency/examples/support/blas"
	"github.com/residency/residency/tracker"
)

// The product of two row-major matrices of 4 GiB, in tiles, at full scale.
const (
	gemmSide   = 32768
	gemmBudget = 3 << 30
	xtBlock    = 8192
)

func gemmRows() (rows []row) {
	for _, c := range []struct {
		tile   int
		how    style
		pinned bool
	}{
		{4096, byTasks, true}, {4096, byTasks, false}, {4096, byLeases, true},
		{2048, byTasks, true}, {2048, byTasks, false},
	} {
		name := fmt.Sprintf("gemm%d/%s/%s", c.tile, c.how, hostName(c.pinned))
		rows = append(rows, row{name, func(r *rig) result { return r.gemm(c.tile/r.scale, c.how, c.pinned) }})
	}
	return append(rows, row{"cublasxt/pinned", (*rig).xt})
}

// matrices are C = A×B, and the elements of C that are checked.
type matrices struct {
	n       int
	a, b, c []float32
	checked []int
	want    []float32
}

func (b *bench) needMatrices() *matrices {
	if b.matrices != nil {
		return b.matrices
	}
	n := gemmSide / b.scale
	m := &matrices{n: n}
	for i, xs := range []*[]float32{&m.a, &m.b, &m.c} {
		*xs = fill(make([]float32, n*n), floats, i)
	}
	const tiles, samples = 16, 4 // in each of the smallest tiles
	rng, side := rand.New(rand.NewPCG(1, 1)), n/tiles
	for i := range tiles * tiles * samples {
		row, col := i/tiles%tiles*side+rng.IntN(side), i%tiles*side+rng.IntN(side)
		m.checked = append(m.checked, row*n+col)
	}
	m.want = make([]float32, len(m.checked))
	parallel(len(m.checked), func(i int) {
		var sum float32
		row, col := m.checked[i]/n, m.checked[i]%n
		for k, x := range m.a[row*n:][:n] {
			sum += x * m.b[k*n+col]
		}
		m.want[i] = sum
	})
	b.matrices = m
	return m
}

// spoil keeps a run from passing on an earlier one's result.
func (m *matrices) spoil() {
	for _, at := range m.checked {
		m.c[at] = 0.5
	}
}

func (m *matrices) check() {
	for i, at := range m.checked {
		expect("C", at, m.c[at], m.want[i])
	}
}

func (m *matrices) speed(took time.Duration) string {
	n := float64(m.n)
	return fmt.Sprintf("%.4g TFLOP/s", 2*n*n*n/took.Seconds()/1e12)
}

// A product is the matrices in a session.
type product struct {
	*session
	*matrices
	tile    int
	buffers [3]*tracker.Buffer[float32] // A, B and C
	tiles   [3][]tracker.View           // row by row
}

func (s *session) newProduct(tile int, how style, pinned bool) *product {
	p := &product{session: s, matrices: s.needMatrices(), tile: tile}
	for i, xs := range [][]float32{p.a, p.b, p.c} {
		p.buffers[i] = register(s, xs, pinned)
		for _, origin := range p.origins(tile) {
			p.tiles[i] = append(p.tiles[i], p.buffers[i].View(origin, tracker.Dim{Count: tile, Stride: p.n}, tracker.Dim{Count: tile, Stride: 1}))
		}
	}
	src := blas.TileSource()
	if s.backend == "cuda" {
		src = get(blas.Find(s.dev.Info().NativeAPI)).TileSource(blas.TF32)
	}
	s.load(how, src, blas.TileKernel)
	return p
}

// origins returns the first element of each tile.
func (m *matrices) origins(tile int) (all []int) {
	for row := 0; row < m.n; row += tile {
		for col := 0; col < m.n; col += tile {
			all = append(all, row*m.n+col)
		}
	}
	return all
}

// multiply is the plain triple loop. As tasks, it fetches each tile of C when that is finished.
func (p *product) multiply() {
	a, b, c, count := p.tiles[0], p.tiles[1], p.tiles[2], p.n/p.tile
	var g grid
	g.global, g.local = blas.TileGrid(p.tile)
	for i := range count {
		for j := range count {
			out := c[i*count+j]
			sum, overwrite := out.Write(), 1
			for k := range count {
				p.launch(g, p.tile, overwrite, sum.Packed(), a[i*count+k].Read().Packed(), b[k*count+j].Read().Packed())
				sum, overwrite = out.ReadWrite(), 0
			}
			if p.runtime != nil {
				get(p.runtime.Fetch(p.ctx, out.Read()))
			}
		}
	}
	p.wait()
}

// gemm times the product from A and B on the host to C on the host.
func (r *rig) gemm(tile int, how style, pinned bool) (res result) {
	if r.backend == "opencl" && tile%blas.TileMultiple != 0 {
		return result{note: fmt.Sprintf("at this scale the tiles are too small for the kernel, which needs %d", blas.TileMultiple)}
	}
	f := r.gemmFloor(tile)
	r.withSession(func(s *session) {
		p := s.newProduct(tile, how, pinned)
		s.limit(r.bytes(gemmBudget))
		c := p.buffers[2]
		res = r.measure(trial{
			session: s,
			prepare: func() {
				for _, buf := range p.buffers {
					must(s.gpu.Evict(r.ctx, buf))
				}
				s.onHost(c.ReadWrite(0, len(p.c)), p.spoil)
			},
			run: func() {
				p.multiply()
				s.onHost(c.Read(0, len(p.c)), func() {})
			},
			check: func() { s.onHost(c.Read(0, len(p.c)), p.check) },
		}, f)
		res.note = p.speed(res.median().took)
	})
	return res
}

func (r *rig) gemmFloor(tile int) floor {
	return r.floorOf(fmt.Sprint("gemm", tile), func() (f floor) {
		m, tileBytes := r.needMatrices(), int64(4*tile*tile)
		rate := func(up bool, xs []float32) float64 {
			var pieces []piece
			for _, origin := range m.origins(tile) {
				pieces = append(pieces, piece{bytesOf(xs[origin:]), int64(4 * tile), int64(tile), int64(4 * m.n)})
			}
			return r.rawRate(up, [][]byte{bytesOf(xs)}, pieces)
		}
		f.up = crossing{tileBytes * int64(leastUploads(m.n/tile, int(r.bytes(gemmBudget)/tileBytes))), rate(true, m.a)}
		f.down = crossing{4 * int64(len(m.c)), rate(false, m.c)}
		r.withSession(func(s *session) {
			p := s.newProduct(tile, byLeases, false)
			f.resident = (&trial{run: p.multiply}).again()
			s.onHost(p.buffers[2].Read(0, len(m.c)), m.check)
		})
		if r.backend == "cuda" {
			r.besideProducts(tile, func() { f.besideKernels = rate(true, m.a) })
		}
		return f
	})
}

// besideProducts calls f while the device multiplies resident tiles, on other queues than its own.
func (r *rig) besideProducts(tile int, f func()) {
	r.withSession(func(s *session) {
		s.load(byTasks, get(blas.Find("cuda")).TileSource(blas.TF32), blas.TileKernel)
		var tiles [3]*tracker.Buffer[float32]
		for i := range tiles {
			tiles[i] = register(s, fill(make([]float32, tile*tile), floats, i), false)
		}
		some := func() {
			for range 32 {
				s.launch(grid{}, tile, 1, tiles[0].Write(0, tile*tile), tiles[1].Read(0, tile*tile), tiles[2].Read(0, tile*tile))
			}
			s.wait()
		}
		some()
		done := make(chan error, 1)
		go func() { done <- catch(f) }()
		defer func() { must(<-done) }()
		for len(done) == 0 {
			some()
		}
	})
}

// leastUploads counts the tiles that the triple loop over count×count tiles uploads, with room
// for so many, if the victim is always the tile that is needed last. No other choice uploads
// fewer. The tile of C that is being summed takes one place, and is never uploaded.
func leastUploads(count, room int) (uploads int) {
	steps, each := count*count*count, count*count
	next := map[int]int{} // the step at which each resident tile of A or B is used again
	for step := range steps {
		i, j, k := step/each, step/count%count, step%count
		a, b := i*count+k, each+k*count+j
		nextA := step + count
		if j == count-1 {
			nextA = steps
		}
		for tile, again := range map[int]int{a: nextA, b: step + each} {
			if _, resident := next[tile]; !resident {
				uploads++
			}
			next[tile] = again
		}
		for len(next) > room-1 {
			victim := -1
			for tile, again := range next {
				if tile != a && tile != b && (victim < 0 || again > next[victim]) {
					victim = tile
				}
			}
			delete(next, victim)
		}
	}
	return uploads
}

// xt times cuBLASXt on the same matrices, pinned: from plain slices it outlasts the deadline. It
// has no budget, and is shown beside the floor of the larger tiles.
func (r *rig) xt() (res result) {
	if r.dev.Info().NativeAPI != "cuda" {
		return result{note: "it needs CUDA"}
	}
	m, f := r.needMatrices(), r.gemmFloor(4096/r.scale)
	r.withPins([][]byte{bytesOf(m.a), bytesOf(m.b), bytesOf(m.c)}, func() {
		xt := get(blas.NewXt(xtBlock / r.scale))
		defer func() { must(xt.Close()) }()
		res = r.measure(trial{prepare: m.spoil, check: m.check, run: func() {
			must(r.ctx.Err())
			must(xt.Multiply(m.c, m.a, m.b, m.n))
		}}, f)
	})
	res.note = m.speed(res.median().took)
	return res
}
