package growth

import (
	"context"
	"sync"

	"github.com/residency/residency/tracker"
)

// This file has the patterns of many waiters, or of many unfinished commands.

// A waitingContext tells when a call begins to wait, as no call can without asking for
// Done.
type waitingContext struct {
	context.Context
	waits func()
}

func (c waitingContext) Done() <-chan struct{} {
	c.waits()
	return c.Context.Done()
}

// crowd starts n goroutines that each use one access. Once they all wait, it releases
// the lease that is in their way.
func (w *world) crowd(m *tracker.Memory, inTheWay *tracker.Lease, n int, access func(i int) tracker.Access) int {
	var waiting sync.WaitGroup
	errs := make(chan error, n)
	for range n { // the runtime keeps what it makes for a goroutine, which is not our heap
		waiting.Go(func() { w.check(<-errs) })
	}
	for range n {
		errs <- nil
	}
	waiting.Wait()
	w.start()
	waiting.Add(n)
	for i := range n {
		go func() {
			ctx := waitingContext{w.ctx, sync.OnceFunc(waiting.Done)}
			l, err := m.Acquire(ctx, access(i))
			ctx.waits() // in case it never did
			l.Release()
			errs <- err
		}()
	}
	waiting.Wait()
	inTheWay.Release()
	for range n {
		w.check(<-errs)
	}
	return n
}

// crowdOnOneRange has one writer in every period, or none if that is zero.
func crowdOnOneRange(period int) func(*world, int) int {
	return func(w *world, n int) int {
		gpu, buf := w.attach(roomy), w.bytes(page)
		w.leastOverLink(page)
		return w.crowd(gpu, w.acquire(w.host, buf.Write(0, page)), n, func(i int) tracker.Access {
			if period > 0 && i%period == 0 {
				return buf.ReadWrite(0, page)
			}
			return buf.Read(0, page)
		})
	}
}

func writersBehindOneReader(w *world, n int) int {
	gpu, buf := w.attach(roomy), w.bytes(n*kib)
	w.leastOverLink(0)
	return w.crowd(gpu, w.acquire(gpu, buf.Read(0, n*kib)), n, func(i int) tracker.Access { return buf.ReadWrite(i*kib, (i+1)*kib) })
}

// crowdWaitsForRoom has n buffers take turns in a budget that holds eight.
func crowdWaitsForRoom(w *world, n int) int {
	gpu, bufs := w.attach(8*page), make([]*tracker.Buffer[byte], n)
	for i := range bufs {
		bufs[i] = w.bytes(page)
	}
	w.leastOverLink(n * page)
	return w.crowd(gpu, w.acquire(gpu, w.bytes(8*page).Read(0, 8*page)), n, func(i int) tracker.Access { return bufs[i].Read(0, page) })
}

// partThenWhole queues kernels that write a part and read the whole in turn, and lets
// none finish until all are queued.
func partThenWhole(w *world, n int) int {
	gpu := w.attach(roomy)
	buf := w.resident(gpu, n/2*256)
	counterOf(gpu).stallKernels()
	w.start()
	for i := range n / 2 {
		w.launch(gpu, buf.Write(i*256, (i+1)*256))
		w.launch(gpu, buf.Read(0, buf.Len()))
	}
	w.resume()
	w.use(w.host, buf.Read(0, buf.Len()))
	w.leastOverLink(buf.Len())
	return n
}

// rowsWhileStalled asks for n rows while no copy can finish, and then uses them.
func rowsWhileStalled(ask func(*world, *tracker.Memory, tracker.Access)) func(*world, int) int {
	return func(w *world, n int) int {
		gpu := w.attach(roomy)
		rows := scattered(1, n, kib, w.bytes(2*n*kib).Read)[0]
		w.stallCopies(gpu)
		w.start()
		for _, row := range rows {
			ask(w, gpu, row)
		}
		w.resume()
		for _, row := range rows {
			w.use(gpu, row)
		}
		w.leastOverLink(n * kib)
		return n
	}
}

func (w *world) prefetch(m *tracker.Memory, a tracker.Access) { w.check(m.Prefetch(w.ctx, a)) }
