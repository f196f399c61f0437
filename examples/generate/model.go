package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/residency/residency/compress"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

type vector = tracker.Buffer[float32]

// A matrix is weights, either in a file or compressed.
type matrix struct {
	file       *tracker.Buffer[byte]
	compressed *compress.Matrix
	typ        dtype
	rows, cols int
}

// readRows returns some rows of w as an argument of the next launch.
func (m *model) readRows(w matrix, lo, hi int) task.Arg {
	if w.compressed != nil {
		m.rows = append(m.rows, w.compressed.Rows(lo, hi))
		return task.Arg{} // the decoder fills it in
	}
	return task.Data(w.file.Read(lo*w.cols*w.typ.size(), hi*w.cols*w.typ.size()))
}

type layer struct {
	attentionNorm, query, key, value, output matrix
	mlpNorm, gate, up, down                  matrix
	cache                                    *vector // a row of keys and values for each position
}

// A model submits the tasks of a transformer. It keeps the first error, so that its steps need
// no check on each line.
type model struct {
	config
	tracker *tracker.Tracker
	rt      *task.Runtime
	files   *checkpoint
	program *task.Program
	library string // that makes the products
	err     error

	tileBytes int

	coder   *compress.Coder // nil unless weights are to be compressed
	decoder *compress.Decoder
	rows    []compress.Rows // for the next launch

	embedding, norm, head matrix
	layers                []layer
	all, perToken         weightBytes

	angles                                        *vector
	x, normed, q, k, v, scores, mixed, gated, ups *vector
	narrowed, logits                              *vector

	text   []int // the tokens that were fed
	prompt int   // how many of them are the prompt
}

func newModel(ctx context.Context, t *tracker.Tracker, rt *task.Runtime, gpu *tracker.Memory, files *checkpoint, prompt int, o options) (*model, error) {
	m, positions := &model{config: files.config, tracker: t, rt: rt, files: files, decoder: compress.NewDecoder(t), prompt: prompt}, prompt+o.tokens
	if o.compress {
		m.coder = compress.NewCoder(t)
	}
	m.program, m.library = newProgram(gpu.Device().Info())
	m.tileBytes = int(min(32<<20, gpu.Room()/16)) // larger tiles would take the room of weights that could stay
	queries, keys := m.Heads*m.HeadSize, m.KeyHeads*m.HeadSize
	for i := 0; i < m.Layers && m.err == nil; i++ {
		weights := func(name string, shape ...int) matrix {
			return m.weights(ctx, fmt.Sprintf("model.layers.%d.%s.weight", i, name), shape...)
		}
		m.layers = append(m.layers, layer{
			weights("input_layernorm", m.Hidden), weights("self_attn.q_proj", queries, m.Hidden), weights("self_attn.k_proj", keys, m.Hidden),
			weights("self_attn.v_proj", keys, m.Hidden), weights("self_attn.o_proj", m.Hidden, queries),
			weights("post_attention_layernorm", m.Hidden), weights("mlp.gate_proj", m.Inner, m.Hidden),
			weights("mlp.up_proj", m.Inner, m.Hidden), weights("mlp.down_proj", m.Hidden, m.Inner),
			m.allocate("cache", positions*2*keys, 1), // it is written, so evicting it would cost twice
		})
	}
	m.norm = m.weights(ctx, "model.norm.weight", m.Hidden)
	embedding, head := files.ends()
	before := m.perToken
	m.embedding = m.weights(ctx, embedding, m.Vocabulary, m.Hidden)
	if m.head = m.embedding; head != embedding && m.err == nil {
		m.perToken = before // a token uses one row of the embedding
		m.head = m.weights(ctx, head, m.Vocabulary, m.Hidden)
	}
	if m.coder != nil {
		m.err = cmp.Or(m.err, m.coder.Close(ctx))
	}
	if m.err != nil {
		return nil, m.err
	}

	for v, n := range map[**vector]int{
		&m.x: m.Hidden, &m.normed: m.Hidden, &m.q: queries, &m.k: keys, &m.v: keys, &m.scores: m.Heads * positions, &m.mixed: queries,
		&m.gated: m.Inner, &m.ups: m.Inner, &m.narrowed: max(m.Hidden, m.Inner, queries), &m.logits: m.Vocabulary,
	} {
		*v = m.allocate("activations", n, 1)
	}
	if m.err == nil {
		m.angles, m.err = tracker.Register(t, m.Rope.rotations(positions, m.HeadSize), tracker.Label("angles"), tracker.Priority(1))
	}
	return m, m.err
}

// weights registers a tensor, which must have the given shape.
func (m *model) weights(ctx context.Context, name string, shape ...int) (w matrix) {
	t, err := m.files.find(name, shape)
	if m.err = cmp.Or(m.err, err); m.err != nil {
		return w
	}
	w = matrix{typ: t.typ, rows: 1, cols: shape[len(shape)-1]}
	if len(shape) == 2 {
		w.rows = shape[0]
	}
	if m.coder != nil && t.typ == bfloat16Type {
		w.compressed, m.err = m.coder.File(ctx, t.file, t.offset, compress.Spec{Rows: w.rows, Cols: w.cols, Label: "weights"})
	} else {
		w.file, m.err = tracker.RegisterFile[byte](m.tracker, t.file, t.offset, int(t.size), tracker.ReadOnly(), tracker.Label("weights"))
	}
	m.all.add(t.size, w.compressed)
	m.perToken.add(t.size, w.compressed)
	return w
}

func (m *model) allocate(label string, n, priority int) (v *vector) {
	if m.err == nil {
		v, m.err = tracker.Allocate[float32](m.tracker, n, tracker.Label(label), tracker.Priority(priority))
	}
	return v
}

// feed queues the work that takes in a token.
func (m *model) feed(ctx context.Context, token int) {
	row, first, position := 2*m.k.Len(), 0, len(m.text)
	if position >= m.prompt {
		first = m.firstSeen(position)
	}
	heads := func(position int) task.Arg {
		return task.ValueOf(headLayout{int32(m.Heads), int32(m.KeyHeads), int32(m.HeadSize), int32(position)})
	}
	m.launch(ctx, "widen", m.Hidden, write(m.x), m.readRows(m.embedding, token, token+1), number(m.embedding.typ))
	for _, l := range m.layers {
		m.normalize(ctx, l.attentionNorm)
		m.multiply(ctx, m.q.Write, l.query, m.normed)
		m.multiply(ctx, m.k.Write, l.key, m.normed)
		m.multiply(ctx, m.v.Write, l.value, m.normed)

		// The cache grows by a row, and attention reads the rows so far, counting from first.
		newest, seen := task.Data(l.cache.Write(position*row, (position+1)*row)), task.Data(l.cache.Read(first*row, (position+1)*row))
		m.launch(ctx, "rope", (m.q.Len()+m.k.Len())/2, update(m.q), newest, read(m.k), read(m.v), read(m.angles), heads(position))
		m.launch(ctx, "score", m.Heads*(position+1-first), update(m.scores), read(m.q), seen, heads(position-first))
		m.launch(ctx, "attend", m.mixed.Len(), write(m.mixed), read(m.scores), seen, heads(position-first))
		m.add(ctx, l.output, m.mixed)

		m.normalize(ctx, l.mlpNorm)
		m.multiply(ctx, m.gated.Write, l.gate, m.normed)
		m.multiply(ctx, m.ups.Write, l.up, m.normed)
		m.launch(ctx, "gate", m.Inner, update(m.gated), read(m.ups))
		m.add(ctx, l.down, m.gated)
	}
	m.text = append(m.text, token)
}

// next returns the token to follow those that were fed.
func (m *model) next(ctx context.Context) (int, error) {
	m.normalize(ctx, m.norm)
	m.multiply(ctx, m.logits.Write, m.head, m.normed)
	if m.err != nil {
		return 0, m.err
	}
	leases, err := m.tracker.Host().AcquireAll(ctx, m.logits.Read(0, m.Vocabulary))
	if err != nil {
		return 0, err
	}
	defer leases.Release()
	best, err := m.choose(m.logits.Slice(leases[0]), m.text, m.prompt)
	if err != nil {
		return 0, err
	}
	return best, m.rt.Wait(ctx)
}

func (m *model) normalize(ctx context.Context, w matrix) {
	m.launch(ctx, "rmsnorm", m.Hidden, write(m.normed), read(m.x), m.readRows(w, 0, 1), number(w.typ), task.Value(m.Epsilon))
}

// multiply sets y to w × x.
func (m *model) multiply(ctx context.Context, y func(lo, hi int) tracker.Access, w matrix, x *vector) {
	m.product(ctx, y, w, x, 0)
}

// add adds w × x to the running vector.
func (m *model) add(ctx context.Context, w matrix, x *vector) { m.product(ctx, m.x.ReadWrite, w, x, 1) }

// product goes through w in tiles of whole rows, so that no task needs much of a budget.
func (m *model) product(ctx context.Context, y func(lo, hi int) tracker.Access, w matrix, x *vector, add int) {
	const rowMultiple = 128                          // that many results keep the next ones aligned
	if m.library == cuBLAS && w.typ != float32Type { // it wants both factors in one type
		m.launch(ctx, "narrow", w.cols, update(m.narrowed), read(x), number(w.typ))
		x = m.narrowed
	}
	step := max(1, m.tileBytes/(w.cols*w.typ.size())/rowMultiple) * rowMultiple
	for lo := 0; lo < w.rows; lo += step {
		hi := min(lo+step, w.rows)
		m.launch(ctx, "product", hi-lo, task.Data(y(lo, hi)), read(x), m.readRows(w, lo, hi), number(w.typ), number(w.cols), number(add))
	}
}

// launch submits a kernel of n work items, which gets n after args.
func (m *model) launch(ctx context.Context, kernel string, n int, args ...task.Arg) {
	const group = 32
	if m.err == nil {
		_, m.err = m.decoder.Submit(ctx, m.rt, task.Task{
			Kernel: m.program.Kernel(kernel), Global: [3]int{(n + group - 1) / group * group}, Local: [3]int{group}, Args: append(args, number(n)),
		}, m.rows...)
	}
	m.rows = m.rows[:0]
}

func read(v *vector) task.Arg   { return task.Data(v.Read(0, v.Len())) }
func write(v *vector) task.Arg  { return task.Data(v.Write(0, v.Len())) }
func update(v *vector) task.Arg { return task.Data(v.ReadWrite(0, v.Len())) }

func number[T ~int | ~int32](n T) task.Arg { return task.Value(int32(n)) }
