package main

import (
	"context"
	_ "embed"
	"math"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

const (
	blockTokens = 16
	size        = 64 // of a key, and of a value
	blockSize   = blockTokens * 2 * size
)

// A cache has the keys and values of all sequences. A block is one row of its buffer. Nothing here says
// which blocks are on the device: each task names those that it needs.
type cache struct {
	rt     *task.Runtime
	blocks *tracker.Buffer[float32]
	used   int32 // blocks that have been handed out
}

// A sequence is some tokens, and the output for the last of them.
type sequence struct {
	table  []int32 // its blocks, in order
	tokens int
	x, y   *tracker.Buffer[float32] // that output, and the place of the next
}

// fork makes s go on from a sequence whose blocks are full. They share those, which nobody writes again.
func (c *cache) fork(ctx context.Context, s, from *sequence) error {
	s.table, s.tokens = slices.Clone(from.table), from.tokens
	_, err := c.rt.Submit(ctx, task.Copy(s.x.Write(0, size), from.x.Read(0, size)))
	return err
}

// feed queues the work that adds a word to s.
func (c *cache) feed(ctx context.Context, s *sequence, word int) error {
	if s.tokens%blockTokens == 0 {
		s.table, c.used = append(s.table, c.used), c.used+1
	}
	last, all := c.blocks.Rows(blockSize, s.table[len(s.table)-1:]), c.blocks.Rows(blockSize, s.table)
	x := task.Data(s.x.Read(0, size))
	if err := c.launch(ctx, "append", last.ReadWrite(), x, task.Value(int32(s.tokens%blockTokens)), task.Value(int32(word))); err != nil {
		return err
	}
	s.tokens, s.x, s.y = s.tokens+1, s.y, s.x
	return c.launch(ctx, "attend", all.Read(), x, task.Data(s.x.Write(0, size)), task.Value(int32(s.tokens)))
}

// launch submits a kernel that gets the base of some blocks, the slot of each, and the bytes between slots.
func (c *cache) launch(ctx context.Context, kernel string, blocks tracker.Access, args ...task.Arg) error {
	_, err := c.rt.Submit(ctx, task.Task{
		Kernel: program.Kernel(kernel), Global: [3]int{size},
		Args: append([]task.Arg{task.Data(blocks), task.Slots(0), task.Stride(0, 0)}, args...),
	})
	return err
}

//go:embed attention.cl
var kernels string

var program = task.NewProgram(backend.Source(kernels, map[string]device.Func{"append": appendInGo, "attend": attendInGo}))

// The rest of this file is attention.cl in Go, for sim.

func token(c *device.Call, i int) []float32 {
	block := int(device.Slice[int32](c, 1)[i/blockTokens]) * int(device.Scalar[int64](c, 2)) / 4
	return device.Slice[float32](c, 0)[block+i%blockTokens*2*size:][:2*size]
}

func appendInGo(c *device.Call) error {
	store(token(c, int(device.Scalar[int32](c, 4))), device.Slice[float32](c, 3), int(device.Scalar[int32](c, 5)))
	return nil
}

func store(token, x []float32, word int) {
	for k := range size {
		token[k], token[size+k] = x[k]+float32((word+k)%5-2), float32(word*k%7-3)-x[k]
	}
}

func attendInGo(c *device.Call) error {
	attend(device.Slice[float32](c, 4), device.Slice[float32](c, 3), int(device.Scalar[int32](c, 5)), func(i int) []float32 { return token(c, i) })
	return nil
}

func attend(y, x []float32, n int, token func(i int) []float32) {
	var weights float32
	clear(y)
	for i := range n {
		var score float32
		for k, key := range token(i)[:size] {
			score += x[k] * key
		}
		weight := float32(math.Exp(float64(score / size)))
		for k, value := range token(i)[size:] {
			y[k] += weight * value
		}
		weights += weight
	}
	for k := range y {
		y[k] /= weights
	}
}
