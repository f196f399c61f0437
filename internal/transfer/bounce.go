package transfer

import (
	"context"
	"sync"

	"github.com/residency/residency/device"
)

// A Hop is one rectangle of a copy between two devices.
type Hop struct {
	Dst, Src device.Mem
	Rect     Rect
}

// bouncePiece is the host memory that each of Bounce's two goroutines takes.
const bouncePiece = 4 << 20

// A bouncing is one piece of a Bounce. Its parts count in that piece's host memory.
type bouncing struct {
	down, up []Part
	size     int64
}

// Bounce copies from a device that this one does not reach, a piece at a time, so that one goes down
// while another comes up. If ctx ends, it stops between pieces and returns a *Halt.
func (l *Link) Bounce(ctx context.Context, from *Link, hops []Hop, turn uint64) error {
	pieces, largest := cutHops(hops)
	var cur cursor
	cur.init(len(pieces))
	var wg sync.WaitGroup
	for range min(2, len(pieces)) {
		wg.Go(func() {
			host := make([]byte, largest)
			for i, ok := cur.take(); ok; i, ok = cur.take() {
				p := &pieces[i]
				for j := range p.down {
					p.down[j].Host.Bytes, p.up[j].Host.Bytes = host, host
				}
				err := from.Download(ctx, p.down, turn)
				if err == nil {
					err = l.Upload(ctx, p.up, turn)
				}
				if err != nil {
					cur.fail(err)
				}
			}
		})
	}
	wg.Wait()
	return cur.err()
}

func cutHops(hops []Hop) (pieces []bouncing, largest int64) {
	for _, h := range hops {
		for _, r := range h.Rect.split(bouncePiece) {
			if len(pieces) == 0 || pieces[len(pieces)-1].size+r.size() > bouncePiece {
				pieces = append(pieces, bouncing{})
			}
			p := &pieces[len(pieces)-1]
			down, up := Part{Mem: h.Src, Rect: r}, Part{Mem: h.Dst, Rect: r}
			down.Rect.packDst(p.size)
			up.Rect.packSrc(p.size)
			p.down, p.up, p.size = append(p.down, down), append(p.up, up), p.size+r.size()
			largest = max(largest, p.size)
		}
	}
	return pieces, largest
}
