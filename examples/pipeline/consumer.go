package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/share"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func consume(ctx context.Context, p *process) (err error) {
	replies, err := share.Publish(ctx, p.name+".consumed")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, replies.Close()) }()
	feed, err := share.Follow(ctx, p.name+".produced")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, feed.Close()) }()

	if err := feed.Wait(ctx, "create"); err != nil {
		return err
	}
	buf, err := share.Open[uint32](ctx, p.tracker, p.name+".data", p.home())
	if err := errors.Join(err, replies.Finish("open", err)); err != nil {
		return err
	}
	info := p.gpu.Device().Info()
	report := fmt.Sprintf("device    %s (%s)\n", info.Name, info.Backend)
	slice := 0
	for ; slice < p.slices; slice++ {
		err := feed.Wait(ctx, sliceName(slice))
		if errors.Is(err, share.ErrAbandoned) {
			report += fmt.Sprintf("producer  gone before it finished slice %d, %s\n", slice, inspect(ctx, p, buf, slice))
			break
		}
		if err == nil {
			err = verify(ctx, p, buf, slice)
		}
		if err != nil {
			return err
		}
	}
	s := p.gpu.Stats()
	_, err = fmt.Fprintf(p.out, "%sconsumer  %d of %d slices verified, %v uploaded, at most %v of a shared budget of %v\n",
		report, slice, p.slices, backend.Size(s.Uploaded), backend.Size(s.Peak), backend.Size(s.Budget))
	return err
}

func verify(ctx context.Context, p *process, buf *tracker.Buffer[uint32], slice int) error {
	lo, hi := p.bounds(slice)
	result := make([]uint32, p.width)
	if err := p.launch(ctx, "refine", task.Out(result), task.Data(buf.Read(lo, hi))); err != nil {
		return err
	}
	for i, got := range result {
		if want := refined(generated(uint32(lo + i))); got != want {
			return fmt.Errorf("element %d is %#x, want %#x", lo+i, got, want)
		}
	}
	return nil
}

// inspect says what a dead producer left of a slice.
func inspect(ctx context.Context, p *process, buf *tracker.Buffer[uint32], slice int) string {
	l, err := p.tracker.Host().Acquire(ctx, buf.Read(p.bounds(slice)))
	if err != nil {
		return "which gives: " + err.Error()
	}
	l.Release()
	return "which it was not writing"
}
