package compress

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
)

// maxPiece is the most elements in a piece. Each piece ends with a page that is partly empty, so
// smaller ones code worse. Larger ones fall out of a core's cache, and leave cores idle on a matrix of 32 MB.
const maxPiece = 512 << 10

// pieces are a matrix, cut up to be coded on several cores.
type pieces struct {
	source   io.ReaderAt
	elements int
	each     int // elements in every piece but the last
}

// cut makes pieces whose number of rows is a power of two, unless one row is too long. Tiles of
// such a height then share no page, so that their replicas do not overlap.
func cut(source io.ReaderAt, rows, cols int) pieces {
	each := min(cols, maxPiece)
	for 2*each <= maxPiece {
		each *= 2
	}
	return pieces{source, rows * cols, min(each, rows*cols)}
}

func (p pieces) count() int { return (p.elements + p.each - 1) / p.each }

// workBytes is what one core needs: room for a piece, and as much again for its pages.
func (p pieces) workBytes() int { return 2 * p.each * elementBytes }

// likelyBytes is enough for the pages unless exceptions are many. Without the margin, real weights
// would often have to be coded twice.
func (p pieces) likelyBytes() int {
	const perPage, margin = (pageBytes - headerBytes) / groupBytes * groupElements, 100 // one part in so many
	pages := func(elements int) int { return (elements + elements/margin + perPage - 1) / perPage }
	return (p.elements/p.each*pages(p.each) + pages(p.elements%p.each)) * pageBytes
}

// encode writes the pages to coded, on one goroutine for each workBytes of work. It returns their
// size. If that is more than coded has, its contents are of no use.
func (p pieces) encode(ctx context.Context, coded, work []byte) (size int, err error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	starts := make([]chan int, p.count()+1) // each piece tells the next where its pages start
	for i := range starts {
		starts[i] = make(chan int, 1)
	}
	starts[0] <- 0

	var taken atomic.Int64
	var cores sync.WaitGroup
	for ; len(work) > 0; work = work[p.workBytes():] {
		mine := work[:p.workBytes()]
		cores.Go(func() {
			for i := int(taken.Add(1)) - 1; i < p.count() && ctx.Err() == nil; i = int(taken.Add(1)) - 1 {
				if err := p.encodeOne(ctx, i, coded, mine, starts); err != nil {
					fail(err)
				}
			}
		})
	}
	cores.Wait()
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	return <-starts[p.count()], nil
}

// encodeOne codes piece i into work, since its place is known only when those before it are coded.
func (p pieces) encodeOne(ctx context.Context, i int, coded, work []byte, starts []chan int) error {
	first := i * p.each
	plain, pages := work[:min(p.each, p.elements-first)*elementBytes], work[len(work)/2:]
	if _, err := p.source.ReadAt(plain, int64(first)*elementBytes); err != nil {
		return err
	}
	size := encodePages(pages, plain, first)
	select {
	case <-ctx.Done():
		return ctx.Err()
	case start := <-starts[i]:
		starts[i+1] <- start + size
		switch {
		case start+size > len(coded):
		case size > len(pages):
			encodePages(coded[start:], plain, first)
		default:
			copy(coded[start:], pages[:size])
		}
		return nil
	}
}

// encodePages codes plain, whose first element has the given index, and returns the size of its
// pages. It writes those that fit.
func encodePages(coded, plain []byte, first int) (size int) {
	var spare page
	for lowest := chooseWindow(plain); len(plain) > 0; size += pageBytes {
		to := &spare
		if size+pageBytes <= len(coded) {
			to = (*page)(coded[size:])
		}
		taken := to.encode(plain, first, lowest)
		plain, first = plain[taken:], first+taken/elementBytes
	}
	return size
}

// indexPages returns the index of each page's first element.
func indexPages(coded []byte) []int {
	firsts := make([]int, len(coded)/pageBytes)
	for i := 1; i < len(firsts); i++ {
		firsts[i] = firsts[i-1] + (*page)(coded[(i-1)*pageBytes:]).header().elements
	}
	return firsts
}
