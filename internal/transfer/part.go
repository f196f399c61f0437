package transfer

import (
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/disk"
)

// Host is the host's end of a copy.
type Host struct {
	Bytes  []byte
	Pinned bool       // for this device, so it needs no staging
	File   disk.Store // in place of Bytes
}

// A Part is one rectangle of a copy over the link. In an upload Rect.Dst is in Mem and
// Rect.Src in Host. In a download it is the other way round.
type Part struct {
	Mem  device.Mem
	Host Host
	Rect Rect

	// hostRows, unless it is nil, places the rows on the host as a List does, from Rect's offset
	// there. On the device they have no gaps. Such a part is always packed.
	hostRows []int32
}

// A direction is up to the device, or down to the host. Planning treats every copy as
// an upload, so that it is written once.
type direction bool

const (
	up   direction = true
	down direction = false
)

// orient turns a rect of direction d into that of an upload, or back.
func (d direction) orient(r *Rect) {
	if d == down {
		r.reverse()
	}
}

// command returns the copy of r, which is in direction d, between mem and host.
func (d direction) command(mem device.Mem, host []byte, r *Rect, block bool) device.Copy {
	if d == down {
		return r.between(device.Place{Host: host}, device.Place{Mem: mem}, block)
	}
	return r.between(device.Place{Mem: mem}, device.Place{Host: host}, block)
}

// narrow reports whether p is many short rows in ordinary memory, which a driver
// copies far more slowly than the host can pack them.
func (p *Part) narrow() bool {
	r := &p.Rect
	return r.Rows >= minNarrowRows && r.Width <= maxNarrowWidth && !p.Host.Pinned && !r.dense()
}

// sameSlice reports whether offsets in h and in other mean the same bytes.
func (h Host) sameSlice(other Host) bool {
	return h.File == other.File && sameBytes(h.Bytes, other.Bytes) && h.Pinned == other.Pinned
}

func sameBytes(a, b []byte) bool { return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0]) }
