package shm

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
)

const (
	magic = "RESIDNCY"

	headerSize = 44
	// Offsets of the words that every segment has. The bell has a cache line to
	// itself.
	membersAt  = 64
	bellAt     = 128
	sleepersAt = 136
	// Body is the offset from which a segment's kind decides the layout.
	Body = 192
)

// A Kind is what a segment holds.
type Kind uint32

// The values are part of the format.
const (
	Buffer Kind = 1 + iota
	Feed
	Budget
	DeviceBuffer
)

// version is the format of a whole segment, and of the protocols on it. Each kind has the
// oldest that knows it, so that older programs go on using the old kinds and refuse the new.
func (k Kind) version() uint32 {
	if k == DeviceBuffer {
		return 2
	}
	return 1
}

func (k Kind) String() string {
	switch k {
	case Buffer:
		return "buffer"
	case Feed:
		return "feed"
	case Budget:
		return "budget"
	case DeviceBuffer:
		return "buffer on a device"
	}
	return fmt.Sprintf("kind %d", uint32(k))
}

// A Header is the part of a segment that never changes.
type Header struct {
	Kind  Kind
	Size  int64 // the bytes to map; the file may be longer
	Elem  int64 // the size of a buffer's element
	Count int64 // a buffer's elements, or a budget's bytes
}

func (h Header) encode() []byte {
	le := binary.LittleEndian
	b := le.AppendUint32([]byte(magic), h.Kind.version())
	b = le.AppendUint32(b, uint32(h.Kind))
	for _, v := range []int64{h.Size, h.Elem, h.Count} {
		b = le.AppendUint64(b, uint64(v))
	}
	return le.AppendUint32(b, crc32.ChecksumIEEE(b))
}

// decode reads the header from the first bytes of a file of the given size.
func decode(b []byte, fileSize int64) (Header, error) {
	le := binary.LittleEndian
	if n := min(len(b), len(magic)); string(b[:n]) != magic[:n] {
		return Header{}, fmt.Errorf("%w: it starts with %q", ErrFormat, b[:n])
	}
	// Another version may keep everything after this field elsewhere.
	if len(b) >= 12 {
		known := Buffer.version()
		if len(b) >= 16 {
			known = Kind(le.Uint32(b[12:])).version()
		}
		if v := le.Uint32(b[8:]); v != known {
			return Header{}, fmt.Errorf("%w: it has %d, and this program reads %d", ErrVersion, v, known)
		}
	}
	if len(b) < headerSize {
		return Header{}, fmt.Errorf("%w: truncated to %d B", ErrFormat, len(b))
	}
	h := Header{
		Kind:  Kind(le.Uint32(b[12:])),
		Size:  int64(le.Uint64(b[16:])),
		Elem:  int64(le.Uint64(b[24:])),
		Count: int64(le.Uint64(b[32:])),
	}
	switch {
	case le.Uint32(b[40:]) != crc32.ChecksumIEEE(b[:40]):
		return Header{}, fmt.Errorf("%w: the header fails its checksum", ErrFormat)
	case h.Kind < Buffer || h.Kind > DeviceBuffer || h.Size < Body || h.Size > math.MaxInt || h.Elem < 0 || h.Count < 0:
		return Header{}, fmt.Errorf("%w: impossible header %+v", ErrFormat, h)
	case fileSize < h.Size:
		return Header{}, fmt.Errorf("%w: truncated to %d B of %d", ErrFormat, fileSize, h.Size)
	}
	return h, nil
}
