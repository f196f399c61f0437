package main

import (
	"context"
	"errors"
	"os"

	"github.com/residency/residency/share"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func produce(ctx context.Context, p *process) (err error) {
	feed, err := share.Publish(ctx, p.name+".produced")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, feed.Close()) }()
	replies, err := share.Follow(ctx, p.name+".consumed")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, replies.Close()) }()

	buf, err := share.Create[uint32](ctx, p.tracker, p.name+".data", p.slices*p.width, share.Replace(), p.home())
	if err := errors.Join(err, feed.Finish("create", err)); err != nil {
		return err
	}
	// The buffer would go with this process if nobody else had it open.
	if err := replies.Wait(ctx, "open"); err != nil {
		return err
	}
	for slice := range p.slices {
		lo, hi := p.bounds(slice)
		if slice == p.crash {
			return dieHolding(ctx, p.gpu, buf.Write(lo, hi))
		}
		err := p.launch(ctx, "generate", task.Data(buf.Write(lo, hi)), task.Value(uint32(lo)))
		if err := errors.Join(err, feed.Finish(sliceName(slice), err)); err != nil {
			return err
		}
	}
	return nil
}

func dieHolding(ctx context.Context, gpu *tracker.Memory, a tracker.Access) error {
	l, err := gpu.Acquire(ctx, a)
	if err != nil {
		return err
	}
	defer l.Cancel()
	self, err := os.FindProcess(os.Getpid())
	if err != nil {
		return err
	}
	return self.Kill()
}
