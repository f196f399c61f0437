package sequence

import (
	"context"
	"sync/atomic"

	"github.com/residency/residency/tracker"
)

// A fetcher prefetches on a goroutine. On the caller's thread, which is busy launching kernels, that
// took a tenth of the time of a compressed model: python/measure.py.
type fetcher struct {
	orders chan fetchOrder
	stop   context.CancelFunc
	ended  chan struct{}
	uses   atomic.Int64 // how many have begun
}

type fetchOrder struct {
	access tracker.Access
	due    int64 // the count of uses from which it would come too late
}

func newFetcher(m *tracker.Memory) *fetcher {
	ctx, stop := context.WithCancel(context.Background())
	f := &fetcher{orders: make(chan fetchOrder, maxPredictions), stop: stop, ended: make(chan struct{})}
	go func() {
		defer close(f.ended)
		for {
			select {
			case <-ctx.Done():
				return
			case o := <-f.orders:
				if f.uses.Load() < o.due {
					_ = m.Prefetch(ctx, o.access) // the step that needs the bytes meets a failure again
				}
			}
		}
	}()
	return f
}

// order asks for bytes that are needed so many uses from now. It gives up if the goroutine is that far behind.
func (f *fetcher) order(a tracker.Access, uses int) {
	select {
	case f.orders <- fetchOrder{a, f.uses.Load() + int64(uses)}:
	default:
	}
}

func (f *fetcher) close() {
	f.stop()
	<-f.ended
}
