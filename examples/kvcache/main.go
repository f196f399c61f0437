// Kvcache serves many conversations from a paged key-value cache that is larger than the device's budget.
// All start with the same prompt, whose blocks they share. A few take a turn at a time, so the blocks of
// the others can leave the device. cache.go is the whole cache.
//
//	go run ./examples/kvcache -sequences 64 -budget 1MiB
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

const (
	promptTokens = 8 * blockTokens
	turnTokens   = 24
	together     = 4 // sequences that take their turns at once
)

type options struct {
	backend          string
	budget           backend.Size
	sequences, turns int
}

func main() {
	o := options{budget: 1 << 20}
	flag.StringVar(&o.backend, "backend", "auto", "auto|cuda|opencl|sim")
	flag.Var(&o.budget, "budget", "memory to use on the device")
	flag.IntVar(&o.sequences, "sequences", 64, "how many conversations")
	flag.IntVar(&o.turns, "turns", 4, "how many turns each takes")
	flag.Parse()
	if _, err := run(context.Background(), o, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "kvcache:", err)
		os.Exit(1)
	}
}

// run returns the last output of each sequence.
func run(ctx context.Context, o options, out io.Writer) (outputs [][]float32, err error) {
	if o.sequences < 1 || o.turns < 1 || o.sequences > 1<<16 || o.turns > 1<<10 {
		return nil, errors.New("want from 1 to 65536 sequences, and from 1 to 1024 turns")
	}
	devices, err := backend.Open(o.backend, 1)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, backend.Close(devices)) }()
	t := tracker.New()
	defer func() { err = errors.Join(err, t.Close(ctx)) }()
	gpu, err := t.Attach(devices[0], tracker.Budget(int64(o.budget)))
	if err != nil {
		return nil, err
	}
	c := new(cache)
	if c.rt, err = task.New(t, task.Config{}); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.rt.Close(ctx)) }()
	// It takes memory only for the blocks that are used.
	blocks := (promptTokens + o.sequences*(o.turns*turnTokens+blockTokens)) / blockTokens
	if c.blocks, err = tracker.Allocate[float32](t, blocks*blockSize, tracker.Label("cache")); err != nil {
		return nil, err
	}
	all := make([]sequence, 1+o.sequences)
	for i := 0; i < len(all) && err == nil; i++ {
		if all[i].x, err = tracker.Allocate[float32](t, size); err == nil {
			all[i].y, err = tracker.Allocate[float32](t, size)
		}
	}
	if err == nil {
		err = converse(ctx, c, &all[0], all[1:], o.turns)
	}
	if err != nil {
		return nil, err
	}
	for _, s := range all[1:] {
		lease, err := t.Host().Acquire(ctx, s.x.Read(0, size))
		if err != nil {
			return nil, err
		}
		outputs = append(outputs, slices.Clone(s.x.Slice(lease)))
		lease.Release()
	}
	moved := gpu.LabelStats()["cache"]
	_, err = fmt.Fprintf(out, "%d sequences have %v of blocks, with %v of the device; %v went up, and %v down\n",
		o.sequences, backend.Size(4*blockSize*int64(c.used)), o.budget, backend.Size(moved.Uploaded), backend.Size(moved.Downloaded))
	return outputs, err
}

// converse queues the prompt, and then every turn of every sequence.
func converse(ctx context.Context, c *cache, prompt *sequence, all []sequence, turns int) (err error) {
	for i := 0; i < promptTokens && err == nil; i++ {
		err = c.feed(ctx, prompt, i)
	}
	for i := 0; i < len(all) && err == nil; i++ {
		err = c.fork(ctx, &all[i], prompt)
	}
	for range turns {
		for lo := 0; lo < len(all); lo += together {
			for step := 0; step < turnTokens*together && err == nil; step++ {
				if i := lo + step%together; i < len(all) {
					err = c.feed(ctx, &all[i], i+all[i].tokens)
				}
			}
		}
	}
	return err
}
