package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"

	"github.com/residency/residency/examples/support/testdev"
)

// A reference is a model in plain Go and float64, with no tracker and no kernel.
type reference struct {
	config
	weights      map[string][]float64
	keys, values [][][]float64 // by layer and position
}

// loadReference reads the files that the program would.
func loadReference(t *testing.T, dir string) *reference {
	t.Helper()
	c := testdev.Must(openCheckpoint(dir))(t)
	defer func() { testdev.OK(t, c.close()) }()
	r := &reference{c.config, map[string][]float64{}, make([][][]float64, c.Layers), make([][][]float64, c.Layers)}
	for name, tensor := range c.tensors {
		data := make([]byte, tensor.size)
		testdev.Must(tensor.file.ReadAt(data, tensor.offset))(t)
		for i := range len(data) / tensor.typ.size() {
			r.weights[name] = append(r.weights[name], float64(tensor.typ.at(data, i)))
		}
	}
	if c.Tied {
		r.weights["lm_head.weight"] = r.weights["model.embed_tokens.weight"]
	}
	return r
}

func inner(a, b []float64) (sum float64) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

func (r *reference) times(name string, x []float64) (y []float64) {
	for row := range slices.Chunk(r.weights[name+".weight"], len(x)) {
		y = append(y, inner(row, x))
	}
	return y
}

func (r *reference) normed(name string, x []float64) (y []float64) {
	for i, w := range r.weights[name+".weight"] {
		y = append(y, w*x[i]/math.Sqrt(inner(x, x)/float64(len(x))+float64(r.Epsilon)))
	}
	return y
}

func (r *reference) turned(x []float64, position int) []float64 {
	half := r.HeadSize / 2
	for head := range slices.Chunk(x, r.HeadSize) {
		for i := range half {
			sin, cos := math.Sincos(float64(position) / math.Pow(r.Rope.Theta, float64(i)/float64(half)))
			z := complex(head[i], head[i+half]) * complex(cos, sin)
			head[i], head[i+half] = real(z), imag(z)
		}
	}
	return x
}

func (r *reference) attention(layer int, q []float64) (y []float64) {
	for head := range r.Heads {
		lo := head * r.KeyHeads / r.Heads * r.HeadSize
		sum, total := make([]float64, r.HeadSize), 0.0
		for at, k := range r.keys[layer] {
			share := math.Exp(inner(q[head*r.HeadSize:][:r.HeadSize], k[lo:]) / math.Sqrt(float64(r.HeadSize)))
			for i := range sum {
				sum[i] += share * r.values[layer][at][lo+i]
			}
			total += share
		}
		for _, v := range sum {
			y = append(y, v/total)
		}
	}
	return y
}

// step takes in a token, and returns the likeliest next one.
func (r *reference) step(token int) int {
	x := slices.Clone(r.weights["model.embed_tokens.weight"][token*r.Hidden:][:r.Hidden])
	add := func(y []float64) {
		for i := range x {
			x[i] += y[i]
		}
	}
	for l := range r.Layers {
		in, position := fmt.Sprintf("model.layers.%d.", l), len(r.keys[l])
		h := r.normed(in+"input_layernorm", x)
		r.keys[l] = append(r.keys[l], r.turned(r.times(in+"self_attn.k_proj", h), position))
		r.values[l] = append(r.values[l], r.times(in+"self_attn.v_proj", h))
		add(r.times(in+"self_attn.o_proj", r.attention(l, r.turned(r.times(in+"self_attn.q_proj", h), position))))
		h = r.normed(in+"post_attention_layernorm", x)
		gates, ups := r.times(in+"mlp.gate_proj", h), r.times(in+"mlp.up_proj", h)
		for i, g := range gates {
			ups[i] *= g / (1 + math.Exp(-g))
		}
		add(r.times(in+"mlp.down_proj", ups))
	}
	logits := r.times("lm_head", r.normed("model.norm", x))
	return slices.Index(logits, slices.Max(logits))
}

func (r *reference) generate(prompt []int, n int) (all []int) {
	var next int
	for _, token := range prompt {
		next = r.step(token)
	}
	for range n {
		all, next = append(all, next), r.step(next)
	}
	return all
}

var small = config{
	Type: "llama", Activation: "silu", Positions: 64, Epsilon: 1e-5, ropeSettings: ropeSettings{Theta: 500},
	Vocabulary: 200, Hidden: 36, Inner: 50, Layers: 2, Heads: 6, KeyHeads: 2, HeadSize: 10,
}

// writeModel writes seeded weights of a type to a new folder, in some shards.
func writeModel(t *testing.T, c config, typ dtype, shards int) (dir string) {
	t.Helper()
	dir, random := t.TempDir(), rand.New(rand.NewPCG(3, 4))
	testdev.OK(t, writeJSON(filepath.Join(dir, "config.json"), c))
	fill := func(t tensor, w *bufio.Writer) error {
		var data []byte
		for int64(len(data)) < t.size {
			switch bits := math.Float32bits(float32(random.NormFloat64() / 2)); typ {
			case float32Type:
				data = binary.LittleEndian.AppendUint32(data, bits)
			case bfloat16Type:
				data = binary.LittleEndian.AppendUint16(data, uint16(bits>>16))
			default: // any sign and fraction, from zero up to 1
				data = binary.LittleEndian.AppendUint16(data, uint16(random.IntN(2)<<15|random.IntN(15<<10)|12<<10*random.IntN(2))&^(1<<14))
			}
		}
		_, err := w.Write(data)
		return err
	}
	all, index := c.tensors(typ), map[string]string{}
	for i, part := range slices.Collect(slices.Chunk(all, (len(all)+shards-1)/shards)) {
		name := singleFile
		if shards > 1 {
			name = fmt.Sprintf("model-%d.safetensors", i+1)
		}
		testdev.OK(t, writeTensors(filepath.Join(dir, name), part, fill))
		for _, tensor := range part {
			index[tensor.name] = name
		}
	}
	if shards > 1 {
		testdev.OK(t, writeJSON(filepath.Join(dir, singleFile+".index.json"), map[string]any{"weight_map": index}))
	}
	return dir
}
