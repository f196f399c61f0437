package main

import (
	"context"
	"errors"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/blas"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// A problem is C = A×B for row-major n×n matrices.
type problem struct {
	n, tile int
	a, b, c []float32
	kernel  task.Kernel
}

// A plan says how to run a problem.
type plan struct {
	budget   int64
	pin      bool
	resident bool // upload before the clock starts, and download after it stops
}

type result struct {
	elapsed              time.Duration
	uploaded, downloaded int64
}

// A matrix is a registered slice and its tiles, row by row.
type matrix struct {
	buf   *tracker.Buffer[float32]
	tiles []tracker.View
}

func (p *problem) register(t *tracker.Tracker, xs []float32) (m matrix, err error) {
	if m.buf, err = tracker.Register(t, xs); err != nil {
		return m, err
	}
	for row := 0; row < p.n; row += p.tile {
		for col := 0; col < p.n; col += p.tile {
			m.tiles = append(m.tiles, m.buf.View(row*p.n+col, tracker.Dim{Count: p.tile, Stride: p.n}, tracker.Dim{Count: p.tile, Stride: 1}))
		}
	}
	return m, nil
}

func (p *problem) multiply(ctx context.Context, dev device.Device, how plan) (r result, err error) {
	t := tracker.New()
	defer func() { err = errors.Join(err, t.Close(ctx)) }()
	mem, err := t.Attach(dev, tracker.Budget(how.budget))
	if err != nil {
		return r, err
	}
	var abc [3]matrix
	for i, xs := range [][]float32{p.a, p.b, p.c} {
		if abc[i], err = p.register(t, xs); err == nil && how.pin {
			err = mem.Pin(ctx, abc[i].buf)
		}
		if err != nil {
			return r, err
		}
	}
	rt, err := task.New(t, task.Config{})
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, rt.Close(ctx)) }()
	if err := p.warmUp(ctx, rt, mem, abc, how.resident); err != nil {
		return r, err
	}

	before, start := mem.Stats(), time.Now()
	if err := p.submit(ctx, rt, abc, !how.resident); err != nil {
		return r, err
	}
	err = rt.Wait(ctx)
	elapsed, after := time.Since(start), mem.Stats()
	return result{elapsed, after.Uploaded - before.Uploaded, after.Downloaded - before.Downloaded}, err
}

// submit is the whole algorithm: the plain triple loop over tiles.
func (p *problem) submit(ctx context.Context, rt *task.Runtime, abc [3]matrix, fetch bool) error {
	a, b, c, tiles := abc[0].tiles, abc[1].tiles, abc[2].tiles, p.n/p.tile
	for i := range tiles {
		for j := range tiles {
			out := c[i*tiles+j]
			for k := range tiles {
				sum := out.ReadWrite()
				if k == 0 {
					sum = out.Write() // so C is never uploaded
				}
				step := p.product(k == 0, task.Data(sum.Packed()),
					task.Data(a[i*tiles+k].Read().Packed()), task.Data(b[k*tiles+j].Read().Packed()))
				if _, err := rt.Submit(ctx, step); err != nil {
					return err
				}
			}
			// Fetching a finished tile now means that evicting it waits for no copy.
			if fetch {
				if _, err := rt.Fetch(ctx, out.Read()); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (p *problem) product(first bool, c, a, b task.Arg) task.Task {
	var overwrite int32
	if first {
		overwrite = 1
	}
	global, local := blas.TileGrid(p.tile)
	return task.Task{
		Kernel: p.kernel, Global: global, Local: local,
		Args: []task.Arg{c, a, b, task.Value(int32(p.tile)), task.Value(overwrite)},
	}
}

// warmUp runs products before the clock starts, since a library compiles or loads code for
// each size of tile, and makes a handle for each queue. They are of A with itself, so C stays
// wrong. Then it leaves no tile on the device or, for a resident run, every one.
func (p *problem) warmUp(ctx context.Context, rt *task.Runtime, mem *tracker.Memory, abc [3]matrix, resident bool) error {
	const most = 16
	in := task.Data(abc[0].tiles[0].Read().Packed())
	for i, out := range abc[2].tiles[:min(most, len(abc[2].tiles))] {
		_, err := rt.Submit(ctx, p.product(true, task.Data(out.Write().Packed()), in, in))
		if err == nil && i == 0 {
			err = rt.Wait(ctx) // or every queue would compile
		}
		if err != nil {
			return err
		}
	}
	if err := errors.Join(rt.Wait(ctx), mem.Evict(ctx, abc[0].buf), mem.Evict(ctx, abc[2].buf)); err != nil {
		return err
	}
	for i := 0; resident && i < len(abc[0].tiles); i++ {
		a, b, c := abc[0].tiles[i].Read(), abc[1].tiles[i].Read(), abc[2].tiles[i].Write()
		if _, err := rt.Prefetch(ctx, 1, a.Packed(), b.Packed(), c.Packed()); err != nil {
			return err
		}
	}
	return rt.Wait(ctx)
}
