// Package transfer moves bytes to, from and within one device at the speed of
// its link. It knows nothing of validity: its callers say what to copy, and keep
// conflicting copies apart.
//
// Every call blocks until its bytes have arrived, or it has been stopped (halt.go). Overlap comes from calling in
// several goroutines, each of which gets a queue of its own. Each direction admits only a
// few bulk calls at a time (window.go). Whoever waits for that, for a queue or for a stage
// is served by turn (line.go), and a long call gives way between its pieces. A goroutine
// waits in that order, window first, and holds no queue or stage while it does. Each window, and
// each lender of queues or stages, has a lock that guards its counts, what is idle and its line.
//
// A part of an upload or download takes one of two routes (route.go). It goes straight
// to the driver (direct.go), or it is packed in a stage: a host buffer with a queue. Packing turns
// many short parts, or narrow rows, into a few large copies, and a pinned stage also
// speeds up large copies of ordinary memory. A plan (plan.go) chooses the routes and
// cuts what is packed into pieces, which several goroutines copy (staged.go).
//
// A part whose host end is a file is always packed: it is read into the stage, or written
// from it (file.go). Config.HostBytes bounds the stages (sizes.go).
//
// Rows by index come as lists (rows.go). Where they are scattered on the device, they are packed
// there too (dock.go).
package transfer

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"

	"github.com/residency/residency/device"
)

// DefaultStaging is enough pinned memory to fill a PCIe 5 link.
const DefaultStaging = 64 << 20

// Config describes a link.
type Config struct {
	Staging int64 // the most host memory to pin
	// HostBytes, unless zero, bounds all the host memory that the link holds for data, pinned or not.
	HostBytes int64
	Budget    Budget
	Log       *slog.Logger
}

// A Budget is charged for the dock, and for staging that the driver mirrors on the device.
type Budget interface {
	Limit() int64
	Reserve(n int64) bool
	Unreserve(n int64)
}

// A Link is the way to one device. It is safe for concurrent use.
type Link struct {
	dev device.Device
	// discrete means that its memory is across a bus. Any other driver copies narrow rows
	// as the host would.
	discrete bool
	// engine means that copies share one link, so more of them at once are no faster. Any
	// other driver copies on the host's cores.
	engine   bool
	up, down way
	within   queues
	staging  staging
	dock     dock
	sizes    sizes
}

// A way is one direction of a link. It shares only the staging with the other, so that a
// stall in one spares the other.
type way struct {
	direction direction
	// Small calls have queues of their own and pass no window, so they never wait for bulk.
	small, bulk queues
	window      window
	plain       plainPool
	staged      atomic.Int64 // calls that pack, or wait to
}

func (w *way) init(dev device.Device, d direction, label string, s sizes) {
	w.direction = d
	w.plain.size, w.plain.most = s.plain, int(s.plainCount)
	w.small.init(dev, label)
	w.bulk.init(dev, label)
}

func (w *way) close() error { return errors.Join(w.small.close(), w.bulk.close(), w.plain.close()) }

// New returns a link to dev. It calls no driver until it is used.
func New(dev device.Device, c Config) *Link {
	info := dev.Info()
	l := &Link{dev: dev, discrete: info.Pinning != device.PinNone}
	l.engine = l.discrete || info.CopyEngine
	l.sizes = newSizes(info.Pinning, c)
	l.up.init(dev, up, "upload", l.sizes)
	l.down.init(dev, down, "download", l.sizes)
	l.within.init(dev, "copy")
	l.staging.init(dev, c, l.sizes)
	l.dock.init(dev, c)
	return l
}

// Upload copies parts from the host. They may belong to many slices and
// allocations, and come in any order. No two may write the same byte.
//
// The turn says how soon the bytes are needed: lower is sooner, and zero means that
// a caller is blocked on them. It orders the calls that wait; one that finds room starts at once.
//
// If ctx ends, it stops between pieces and returns a *Halt.
func (l *Link) Upload(ctx context.Context, parts []Part, turn uint64) error {
	h := newHalt(ctx)
	return h.end(l.transfer(&l.up, h, parts, turn))
}

// Download is Upload the other way. After a failure, any of the parts may
// have arrived. A file's failure is a *disk.Error.
func (l *Link) Download(ctx context.Context, parts []Part, turn uint64) error {
	h := newHalt(ctx)
	return h.end(l.transfer(&l.down, h, parts, turn))
}

// Close releases the link's queues and staging. No call may be under way.
func (l *Link) Close() error {
	return errors.Join(l.up.close(), l.down.close(), l.within.close(), l.dock.close(), l.staging.freeAll(context.Background()))
}

// RelayPiece returns the size of the pieces in which to move size bytes from one
// device to another through the host: enough of them for the two halves to
// overlap, each large enough to fill the link.
func RelayPiece(size int64) int64 { return min(max(size/8, 4<<20), 128<<20) }
