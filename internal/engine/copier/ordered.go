package copier

import (
	"cmp"
	"context"

	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/observe"
	"github.com/residency/residency/internal/transfer"
)

// This file has the copies whose pieces have to go in an order.

// Relay takes bytes from one device to another through the host. Each of up follows the one of
// down with the same index. They go in pieces, so that downloads and uploads overlap.
func Relay(ctx context.Context, down, up []*Copy) error {
	var total int64
	for _, c := range down {
		total += c.size()
	}
	var ends []int
	for i, size := 0, int64(0); i < len(down); i++ {
		size += down[i].size()
		if size >= transfer.RelayPiece(total)*3/4 || i == len(down)-1 {
			ends, size = append(ends, i+1), 0
		}
	}
	arrived, downErr := make(chan int, len(ends)), error(nil)
	download := func() {
		defer close(arrived)
		for from, i := 0, 0; i < len(ends); from, i = ends[i], i+1 {
			if downErr = Run(ctx, down[from:ends[i]]); downErr != nil {
				return
			}
			arrived <- ends[i]
		}
	}
	if len(ends) == 1 {
		download()
	} else {
		go download()
	}
	var err error
	for from := 0; ; {
		end, ok := <-arrived
		if !ok {
			return cmp.Or(downErr, err)
		}
		if err == nil {
			err, from = Run(ctx, up[from:end]), end
		}
	}
}

// Shift makes c, which is one row within one memory, and may overlap itself. A driver's copy must not,
// so then each piece is no longer than the distance. It returns the bytes of those that have succeeded.
func Shift(c Copy) (done int64, err error) {
	began, by := observe.Now(), c.Rect.Src-c.Rect.Dst
	distance := max(by, -by)
	if c.To.Mem() != c.From.Mem() {
		distance = c.Rect.Width
	}
	for done < c.Rect.Width && err == nil {
		piece := transfer.Rect{Dst: c.Rect.Dst + done, Width: min(distance, c.Rect.Width-done), Rows: 1}
		if by < 0 {
			piece.Dst = c.Rect.Dst + c.Rect.Width - done - piece.Width
		}
		piece.Src = piece.Dst + by
		if err = c.To.Endpoint().Link.Copy(c.To.Mem(), c.From.Mem(), []transfer.Rect{piece}); err == nil {
			done += piece.Width
		}
	}
	report([]*Copy{&c}, ledger.Local, began, err)
	return done, err
}
