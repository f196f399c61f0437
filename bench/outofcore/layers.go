package main

import (
	"errors"
	"fmt"
	"math"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/blas"
	"github.com/residency/residency/tracker"
)

// The 12 GiB of bfloat16 weights of a transformer with 7 billion parameters, at full scale.
const (
	layerCount   = 32
	narrow, wide = 4096, 11008
	layersBudget = 6 << 30
)

// layerShapes are the rows and columns of the matrices of one layer.
var layerShapes = [][2]int{{narrow, narrow}, {narrow, narrow}, {narrow, narrow}, {narrow, narrow}, {wide, narrow}, {wide, narrow}, {narrow, wide}}

func layerRows() (rows []row) {
	for _, pinned := range []bool{true, false} {
		for _, c := range []struct {
			name     string
			how      style
			prefetch bool
		}{{"leases", byLeases, false}, {"prefetch", byLeases, true}, {"tasks", byTasks, false}} {
			name := fmt.Sprintf("layers/%s/%s", c.name, hostName(pinned))
			rows = append(rows, row{name, func(r *rig) result { return r.passes(c.how, pinned, c.prefetch) }})
		}
	}
	return rows
}

// layers are the weights and one token's vector. A pass adds the product of each matrix with
// that vector to one result. So each kernel depends on the one before, as in a model.
type layers struct {
	weights []weights
	x       []uint16
	bytes   int64

	checked []int     // elements of the result
	want    []float32 // what one pass adds to each
}

type weights struct {
	rows, cols int
	data       []uint16
}

func (b *bench) needLayers() *layers {
	if b.layers != nil {
		return b.layers
	}
	l := &layers{x: fill(make([]uint16, wide/b.scale), bfloats, -1)}
	for i := range layerCount * len(layerShapes) {
		shape := layerShapes[i%len(layerShapes)]
		rows, cols := shape[0]/b.scale, shape[1]/b.scale
		l.weights = append(l.weights, weights{rows, cols, fill(make([]uint16, rows*cols), bfloats, i)})
		l.bytes += int64(2 * rows * cols)
	}
	const samples = 128
	for i := range samples {
		l.checked = append(l.checked, i*(len(l.x)-1)/(samples-1))
	}
	l.want = make([]float32, samples)
	parallel(samples, func(i int) {
		for _, w := range l.weights {
			if row := l.checked[i]; row < w.rows {
				l.want[i] += dot(w.data[row*w.cols:][:w.cols], l.x)
			}
		}
	})
	b.layers = l
	return l
}

func dot(row, x []uint16) (sum float32) {
	for i, w := range row {
		sum += math.Float32frombits(uint32(w)<<16) * math.Float32frombits(uint32(x[i])<<16)
	}
	return sum
}

// The kernel takes the result, the vector, a matrix, and its rows and columns.
const (
	layerKernel = "layer"
	layerGroup  = 64 // work items for each row
	layerOpenCL = `
kernel void layer(global float *y, global const ushort *x, global const ushort *w, int rows, int cols) {
	local float parts[64];
	size_t row = get_group_id(0), me = get_local_id(0);
	float sum = 0;
	for (int i = me; i < cols; i += 64) sum += as_float((uint)w[row*cols + i] << 16) * as_float((uint)x[i] << 16);
	parts[me] = sum;
	barrier(CLK_LOCAL_MEM_FENCE);
	if (me == 0) {
		for (int i = 1; i < 64; i++) sum += parts[i];
		y[row] += sum;
	}
}`
)

func layerInGo(c *device.Call) error {
	y, x, w := device.Slice[float32](c, 0), device.Slice[uint16](c, 1), device.Slice[uint16](c, 2)
	cols := int(device.Scalar[int32](c, 4))
	for row := range int(device.Scalar[int32](c, 3)) {
		y[row] += dot(w[row*cols:][:cols], x)
	}
	return nil
}

func layerProduct(c *device.Call) blas.Product {
	rows, cols := device.Scalar[int32](c, 3), device.Scalar[int32](c, 4)
	return blas.Product{M: 1, N: int(rows), K: int(cols), Type: blas.BFloat16, Float32C: true, TransposeB: true, Add: true}
}

// A model is the layers in a session.
type model struct {
	*session
	*layers
	reads  []tracker.Access // of each matrix
	vector tracker.Access
	y      []float32
	result *tracker.Buffer[float32]
	passes int
}

func (s *session) newModel(how style, pinned bool) *model {
	m := &model{session: s, layers: s.needLayers()}
	for _, w := range m.weights {
		m.reads = append(m.reads, register(s, w.data, pinned).Read(0, len(w.data)))
	}
	m.y = make([]float32, len(m.x))
	m.vector, m.result = register(s, m.x, false).Read(0, len(m.x)), register(s, m.y, false)
	src := device.Source{OpenCL: layerOpenCL, Go: map[string]device.Func{layerKernel: layerInGo}}
	if s.backend == "cuda" {
		src.Native = map[string][]device.Native{layerKernel: {get(blas.Find(s.dev.Info().NativeAPI)).Gemm(layerProduct)}}
	}
	s.load(how, src, layerKernel)
	return m
}

// pass goes through the matrices, prefetches the one that is so far ahead, if any, and reads the result.
func (m *model) pass(ahead int) {
	for i, w := range m.weights {
		m.launch(grid{[3]int{w.rows * layerGroup}, [3]int{layerGroup}}, w.rows, w.cols, m.result.ReadWrite(0, len(m.y)), m.vector, m.reads[i])
		if ahead > 0 {
			if err := m.gpu.Prefetch(m.ctx, m.reads[(i+ahead)%len(m.reads)]); !errors.Is(err, tracker.ErrOutOfMemory) {
				must(err)
			}
		}
	}
	m.wait()
	m.passes++
	m.onHost(m.result.Read(0, len(m.y)), func() {
		for i, at := range m.checked {
			expect("the result", at, m.y[at], float32(m.passes)*m.want[i])
		}
	})
}

// passes times one pass of a loop that has settled.
func (r *rig) passes(how style, pinned, prefetch bool) (res result) {
	f, ahead := r.floorOf("layers", r.layersFloor), 0
	if prefetch {
		ahead = r.ahead
	}
	r.withSession(func(s *session) {
		m := s.newModel(how, pinned)
		s.limit(r.bytes(layersBudget))
		res = r.measure(trial{session: s, warmUps: 2, run: func() { m.pass(ahead) }}, f)
	})
	return res
}

// layersFloor counts what cannot stay on the device from one pass to the next.
func (r *rig) layersFloor() (f floor) {
	l := r.needLayers()
	var slices [][]byte
	var pieces []piece
	for _, w := range l.weights[:len(l.weights)/4] {
		slices, pieces = append(slices, bytesOf(w.data)), append(pieces, whole(bytesOf(w.data)))
	}
	f.up = crossing{l.bytes - r.bytes(layersBudget), r.rawRate(true, slices, pieces)}
	r.withSession(func(s *session) {
		m := s.newModel(byLeases, false)
		f.resident = (&trial{run: func() { m.pass(0) }}).again()
	})
	return f
}
