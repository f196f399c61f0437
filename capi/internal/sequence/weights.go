package sequence

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"github.com/residency/residency/compress"
	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

const elementBytes = 2 // of a bfloat16

// A Weight describes bytes that never change. Its fields are those of rsd_weight.
type Weight struct {
	Label string

	Data   []byte // or nil, for bytes of a file
	Path   string
	Offset int64

	Size, Piece      int
	Compress, Chosen bool
}

func (w *Weight) piece() int64 { return int64(cmp.Or(w.Piece, w.Size)) }

// A stored is a weight that has been loaded. It is plain or coded.
type stored struct {
	label  string
	size   int64
	chosen bool
	plain  *tracker.Buffer[byte]
	coded  *compress.Matrix // of one column, so that any elements are a run of rows
	whole  tracker.Access   // brings all of it to the memory
}

func (w *stored) rows(u Use) compress.Rows {
	return w.coded.Rows(int(u.Offset/elementBytes), int((u.Offset+u.Size)/elementBytes))
}

// access returns the read that brings a use to the memory.
func (w *stored) access(u Use) (tracker.Access, error) {
	if w.coded != nil {
		return w.rows(u).Stored()
	}
	return w.plain.Read(int(u.Offset), int(u.Offset+u.Size)), nil
}

// Coded reports whether weight i is coded, so that its Data is no longer used.
func (s *Sequence) Coded(i int) bool { return s.weights[i].coded != nil }

// Load gives s its weights, in the order in which they are likely to be used. Call it once.
func (s *Sequence) Load(ctx context.Context, weights []Weight) (err error) {
	m, largest := s.place.Memory, int64(0)
	var likely []int
	for i, w := range weights {
		switch {
		case w.Size < 0 || w.Piece < 0 || w.Piece > w.Size || w.Compress && w.Size%elementBytes != 0:
			return fmt.Errorf("weight %q of %d B, in pieces of %d B: %w", w.Label, w.Size, w.Piece, tracker.ErrInvalid)
		case w.piece() > m.Room():
			return fmt.Errorf("weight %q needs %d B at once, and %v has room for %d B: %w", w.Label, w.piece(), m, m.Room(), tracker.ErrOutOfMemory)
		case !w.Chosen && w.Piece == 0:
			likely = append(likely, i)
		}
		largest = max(largest, w.piece())
	}
	coder := compress.NewCoder(s.tracker)
	defer func() { err = errors.Join(err, coder.Close(context.WithoutCancel(ctx))) }()
	for _, w := range weights {
		loaded := stored{label: w.Label, size: int64(w.Size), chosen: w.Chosen}
		if w.Compress && s.hasRoomToDecode(&w, largest) {
			loaded.coded, err = s.code(ctx, coder, &w)
		}
		if err == nil && loaded.coded == nil {
			loaded.plain, err = s.register(ctx, &w)
		}
		if err == nil {
			// This fails for a weight that is too large to decode at once. Its pieces can still be used, and do not need whole.
			loaded.whole, _ = loaded.access(Use{Size: loaded.size})
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return fmt.Errorf("weight %q: %w", w.Label, err)
		}
		s.weights = append(s.weights, loaded)
	}
	s.order, s.window = newOrder(likely), m.Room()/windowShare
	return nil
}

// hasRoomToDecode reports whether every weight still fits if w is coded. Its scratch stays for good,
// and on the host so do its coded bytes.
func (s *Sequence) hasRoomToDecode(w *Weight, largest int64) bool {
	const slack = 16 << 10 // a piece may lie in two more pages of the coded form than it fills
	room := s.place.Memory.Room()
	if s.place.Memory.Device() == nil {
		room -= int64(w.Size) + largest
	}
	return w.piece()+largest+slack <= room-room/8
}

// code returns nil if w is better left plain.
func (s *Sequence) code(ctx context.Context, coder *compress.Coder, w *Weight) (m *compress.Matrix, err error) {
	spec := compress.Spec{Rows: w.Size / elementBytes, Cols: 1, Label: w.Label}
	if w.Data != nil {
		m, err = coder.Slice(ctx, unsafe.Slice((*uint16)(unsafe.Pointer(unsafe.SliceData(w.Data))), spec.Rows), spec)
	} else {
		var f *os.File
		if f, err = s.open(w.Path); err == nil {
			m, err = coder.File(ctx, f, w.Offset, spec)
		}
	}
	if err != nil || m.Coded() {
		return m, err
	}
	return nil, m.Close(ctx)
}

func (s *Sequence) register(ctx context.Context, w *Weight) (*tracker.Buffer[byte], error) {
	if w.Data == nil {
		f, err := s.open(w.Path)
		if err != nil {
			return nil, err
		}
		return tracker.RegisterFile[byte](s.tracker, f, w.Offset, w.Size, tracker.Label(w.Label), tracker.ReadOnly())
	}
	b, err := tracker.Register(s.tracker, w.Data, tracker.Label(w.Label), tracker.ReadOnly())
	if dev := s.place.Memory.Device(); err == nil && dev != nil && dev.Info().Pinning == device.PinHost {
		_ = s.place.Memory.Pin(ctx, b) // copies then go through staging
	}
	return b, err
}

func (s *Sequence) open(path string) (*os.File, error) {
	if f := s.files[path]; f != nil {
		return f, nil
	}
	f, err := os.Open(path)
	if err == nil {
		s.files[path] = f
	}
	return f, err
}
