package compress

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"os"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// These are each one part in so many of the host's budget.
const (
	// Coded bytes leave this much free. Without it, the host could not cache what is left in files,
	// nor take what a device writes back.
	freeShare = 8
	// The cores' work space stays within this, by using fewer of them. Without it, many cores
	// would take a small budget from the coded bytes.
	workShare = 16
)

// A Spec describes a matrix, which lies row after row with no gaps.
type Spec struct {
	Rows, Cols int
	Label      string // as for tracker.Label
	Priority   int    // as for tracker.Priority
}

func (s Spec) options(more ...tracker.BufferOption) []tracker.BufferOption {
	return append(more, tracker.Label(s.Label), tracker.Priority(s.Priority))
}

// A Coder makes matrices, one at a time and on all cores.
//
// It leaves a matrix plain if that would not shrink, or if its coded bytes would leave under an
// eighth of the host's budget free. It pins coded bytes for the devices that are attached by then.
type Coder struct {
	tracker *tracker.Tracker
	charged atomic.Int64 // the bytes of its coded matrices

	turn turn                  // guards the rest
	made int                   // coded matrices
	work *tracker.Buffer[byte] // kept, since fresh pages for each matrix would cost as much as its own
}

// NewCoder returns a coder for matrices of t.
func NewCoder(t *tracker.Tracker) *Coder { return &Coder{tracker: t, turn: newTurn()} }

// Slice makes a matrix of xs, which are the bits of bfloat16. If it is coded, xs is the caller's
// again. Otherwise xs stays registered as read-only until the matrix ends.
func (c *Coder) Slice(ctx context.Context, xs []uint16, s Spec) (*Matrix, error) {
	plain := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(xs))), len(xs)*elementBytes)
	return c.newMatrix(ctx, s, bytes.NewReader(plain), func(size int) (*tracker.Buffer[byte], error) {
		if size != len(plain) {
			return nil, errorf(tracker.ErrRange, "matrix %q of %d × %d from a slice of %d", s.Label, s.Rows, s.Cols, len(xs))
		}
		return tracker.Register(c.tracker, plain, s.options(tracker.ReadOnly())...)
	})
}

// File makes a matrix of the elements that start at a byte offset in f. If it is coded, f is not
// used again. Otherwise those bytes stay registered as read-only, as by tracker.RegisterFile.
func (c *Coder) File(ctx context.Context, f *os.File, offset int64, s Spec) (*Matrix, error) {
	return c.newMatrix(ctx, s, section{f, offset}, func(size int) (*tracker.Buffer[byte], error) {
		return tracker.RegisterFile[byte](c.tracker, f, offset, size, s.options(tracker.ReadOnly())...)
	})
}

// A section reads a file from an offset on, past the host's cache, and fails as the tracker would.
type section struct {
	file   *os.File
	offset int64
}

func (s section) ReadAt(to []byte, at int64) (int, error) {
	n, err := s.file.ReadAt(to, s.offset+at)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return n, &tracker.FileError{Op: "read", Path: s.file.Name(), Offset: s.offset + at + int64(n), Err: err}
	}
	return n, nil
}

// newMatrix registers the plain bytes first, so that the tracker checks them whether or not they stay.
func (c *Coder) newMatrix(ctx context.Context, s Spec, source io.ReaderAt, register func(size int) (*tracker.Buffer[byte], error)) (*Matrix, error) {
	if s.Rows < 0 || s.Cols < 0 || s.Rows > math.MaxInt/elementBytes/max(s.Cols, 1) {
		return nil, errorf(tracker.ErrRange, "matrix %q of %d × %d", s.Label, s.Rows, s.Cols)
	}
	if err := c.takeTurn(ctx); err != nil {
		return nil, err
	}
	defer c.turn.end()
	plain, err := register(s.Rows * s.Cols * elementBytes)
	if err != nil {
		return nil, err
	}
	var m *Matrix
	if plain.Len() > 0 {
		m, err = c.code(ctx, s, cut(source, s.Rows, s.Cols))
	}
	if m == nil && (err == nil || errors.Is(err, tracker.ErrOutOfMemory)) {
		return &Matrix{spec: s, buffer: plain}, nil
	}
	return m, errors.Join(err, plain.Unregister(context.WithoutCancel(ctx)))
}

// code returns nil if the matrix should stay plain. The buffer must have its size before it is
// filled, so code guesses that, and tries again if the pages turn out to need more.
func (c *Coder) code(ctx context.Context, s Spec, p pieces) (*Matrix, error) {
	for size := p.likelyBytes(); size < p.elements*elementBytes && c.hasRoom(size); {
		buffer, err := tracker.Allocate[byte](c.tracker, size, s.options()...)
		if err != nil {
			return nil, err
		}
		var firsts []int
		if firsts, size, err = c.fill(ctx, buffer, p); firsts != nil {
			c.pin(ctx, buffer)
			c.charged.Add(int64(buffer.Len()))
			c.made++
			return &Matrix{s, buffer, firsts, c.made, &c.charged}, nil
		}
		if err := errors.Join(err, buffer.Unregister(context.WithoutCancel(ctx))); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

// hasRoom goes by its own count too. Coded bytes do not lessen Room if there is no HostBudget, or
// if there is a SpillDir, and would then fill the machine's memory or the disk.
func (c *Coder) hasRoom(size int) bool {
	host := c.tracker.Host()
	budget := host.Stats().Budget
	return min(host.Room(), budget-c.charged.Load())-int64(size) >= budget/freeShare
}

// fill codes p into buffer, and returns the size of the pages. It returns their index if they fit.
func (c *Coder) fill(ctx context.Context, buffer *tracker.Buffer[byte], p pieces) (firsts []int, size int, err error) {
	work, err := c.workFor(ctx, p)
	if err != nil {
		return nil, 0, err
	}
	leases, err := c.tracker.Host().AcquireAll(ctx, buffer.Write(0, buffer.Len()).Try(), work)
	if err != nil {
		return nil, 0, err
	}
	defer leases.Release()
	coded := buffer.Slice(leases[0])
	preferHugePages(coded)
	if size, err = p.encode(ctx, coded, c.work.Slice(leases[1])); err != nil || size > len(coded) {
		return nil, size, err
	}
	return indexPages(coded[:size]), size, nil
}

// workFor returns work space for as many cores as p should have.
func (c *Coder) workFor(ctx context.Context, p pieces) (_ tracker.Access, err error) {
	affordable := c.tracker.Host().Stats().Budget / workShare / int64(p.workBytes())
	size := p.workBytes() * max(1, int(min(affordable, int64(runtime.GOMAXPROCS(0)), int64(p.count()))))
	if c.work.Len() < size {
		if err = giveUp(ctx, &c.work); err == nil {
			c.work, err = tracker.Allocate[byte](c.tracker, size, tracker.Label("compress work"), tracker.Purgeable())
		}
	}
	return c.work.Write(0, size), err
}

// pin leaves out drivers that mirror pinned bytes, since the whole matrix would then take the device's memory.
func (c *Coder) pin(ctx context.Context, buffer *tracker.Buffer[byte]) {
	for _, m := range c.tracker.Memories() {
		if m.Device().Info().Pinning == device.PinHost {
			_ = m.Pin(ctx, buffer) // copies then go through staging
		}
	}
}

func (c *Coder) takeTurn(ctx context.Context) error {
	if c == nil || c.tracker == nil {
		return errorf(tracker.ErrInvalid, "a Coder with no tracker")
	}
	return c.turn.take(ctx)
}

// Close gives the coder's work space back to the host's budget. Its matrices stay, and a later call
// takes work space again.
func (c *Coder) Close(ctx context.Context) error {
	if err := c.takeTurn(ctx); err != nil {
		return err
	}
	defer c.turn.end()
	return giveUp(ctx, &c.work)
}
