package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
)

var randomModels = map[string]config{
	"tiny": {Vocabulary: 256, Hidden: 128, Inner: 352, Layers: 4, Heads: 4, KeyHeads: 2, HeadSize: 32},
	"7b":   {Vocabulary: 32000, Hidden: 4096, Inner: 11008, Layers: 32, Heads: 32, KeyHeads: 32, HeadSize: 128},
}

// writeRandom writes a model of seeded bfloat16 weights to dir.
func writeRandom(ctx context.Context, dir, name string) error {
	c, ok := randomModels[name]
	if !ok {
		return fmt.Errorf("%w: want -random tiny or 7b", errUsage)
	}
	c.Type, c.Activation, c.Positions, c.Epsilon, c.Theta = "llama", "silu", 4096, 1e-5, 10000
	if err := writeJSON(filepath.Join(dir, "config.json"), c); err != nil {
		return err
	}

	// Each tensor repeats a stretch of this noise, which is quicker to write than to draw.
	const length = 1 << 20
	random, noise := rand.New(rand.NewPCG(1, 2)), make([]byte, 0, 2*length)
	for range length {
		noise = binary.LittleEndian.AppendUint16(noise, drawWeight(random, c.Hidden))
	}
	one := []byte{0x80, 0x3f}
	return writeTensors(filepath.Join(dir, singleFile), c.tensors(bfloat16Type), func(t tensor, w *bufio.Writer) error {
		stretch := noise[2*random.IntN(length/2):]
		if len(t.Shape) == 1 {
			stretch = one
		}
		for left := t.size; left > 0; left -= int64(len(stretch)) {
			if _, err := w.Write(stretch[:min(left, int64(len(stretch)))]); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}

// drawWeight returns a bfloat16 that is normal, at a scale that varies as it does among the rows
// and columns of a trained model. With one scale, exponents would spread less than real ones and
// flatter -compress.
func drawWeight(random *rand.Rand, width int) uint16 {
	const spread = 0.33 // of the scale's logarithm; it fits SmolLM2-135M
	scale := 2 / math.Sqrt(float64(width)) * math.Exp(spread*random.NormFloat64()-spread*spread)
	return uint16(math.Float32bits(float32(scale*random.NormFloat64())) >> 16)
}

// tensors lists those of a model.
func (c config) tensors(typ dtype) (all []tensor) {
	add := func(name string, shape ...int) {
		size := int64(typ.size())
		for _, n := range shape {
			size *= int64(n)
		}
		all = append(all, tensor{entry: entry{Type: typeNames[typ], Shape: shape}, name: name + ".weight", typ: typ, size: size})
	}
	add("model.embed_tokens", c.Vocabulary, c.Hidden)
	for i := range c.Layers {
		layer := fmt.Sprintf("model.layers.%d.", i)
		add(layer+"input_layernorm", c.Hidden)
		add(layer+"self_attn.q_proj", c.Heads*c.HeadSize, c.Hidden)
		add(layer+"self_attn.k_proj", c.KeyHeads*c.HeadSize, c.Hidden)
		add(layer+"self_attn.v_proj", c.KeyHeads*c.HeadSize, c.Hidden)
		add(layer+"self_attn.o_proj", c.Hidden, c.Heads*c.HeadSize)
		add(layer+"post_attention_layernorm", c.Hidden)
		add(layer+"mlp.gate_proj", c.Inner, c.Hidden)
		add(layer+"mlp.up_proj", c.Inner, c.Hidden)
		add(layer+"mlp.down_proj", c.Hidden, c.Inner)
	}
	add("model.norm", c.Hidden)
	if !c.Tied {
		add("lm_head", c.Vocabulary, c.Hidden)
	}
	return all
}

func writeJSON(path string, v any) error {
	text, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}

// writeTensors writes a safetensors file, whose data comes from fill.
func writeTensors(path string, all []tensor, fill func(tensor, *bufio.Writer) error) (err error) {
	header, end := map[string]entry{}, int64(0)
	for _, t := range all {
		t.Offsets, end = []int64{end, end + t.size}, end+t.size
		header[t.name] = t.entry
	}
	text, err := json.Marshal(header)
	if err != nil {
		return err
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	w := bufio.NewWriter(f)
	_, err = w.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...))
	for i := 0; i < len(all) && err == nil; i++ {
		err = fill(all[i], w)
	}
	return errors.Join(err, w.Flush())
}
