// Package copier runs a list of copies between memories, in as few driver calls as it can, and
// counts them.
//
// It has no state and no lock. Its caller has chosen the copies, has given them room, and keeps
// conflicting ones apart. It makes no replica and evicts none. The routes between kinds of
// memory are all in copyOnce.
package copier

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/hostpin"
	"github.com/residency/residency/internal/engine/ledger"
	"github.com/residency/residency/internal/observe"
	"github.com/residency/residency/internal/transfer"
)

// A Kind is a kind of memory.
type Kind uint8

// The kinds.
const (
	Device Kind = iota + 1
	Host
	Disk
)

// An Endpoint is one memory, as copies see it. It is immutable.
type Endpoint struct {
	observe.MemoryID
	Kind      Kind
	Link      *transfer.Link // nil for the disk
	Pins      *hostpin.Link  // pins the host's cache for a device
	MayPin    func() bool    // whether Pins may pin more
	Observers *observe.Observers
}

// IsDevice reports whether the memory is a device.
func (e *Endpoint) IsDevice() bool { return e.Kind == Device }

// IsHost reports whether the memory is the host.
func (e *Endpoint) IsHost() bool { return e.Kind == Host }

// IsDisk reports whether the memory is the disk.
func (e *Endpoint) IsDisk() bool { return e.Kind == Disk }

// A Place is a replica, as copies see it. What it returns does not change during a copy.
type Place interface {
	Endpoint() *Endpoint
	Mem() device.Mem // its allocation; nil for a home that is not on a device
	HostBytes() []byte
	File() disk.Store
	Account() *ledger.Account
	Owner() fmt.Stringer // its buffer
}

// A Copy is one rectangle, or some listed rows, from one place to another.
type Copy struct {
	From, To Place // From is nil for a fill with zeros
	Rect     transfer.Rect
	Rows     *transfer.Rows // unless it is nil, Rect gives only the size
	Turn     uint64         // on the link: lower is sooner, and zero if a caller is blocked
	Pinned   bool           // the host's end is pinned for the device
	Bounces  bool           // it is between devices with no direct path
	Done     bool           // set once it has succeeded
}

// source returns the memory that c reads. That of a fill has no kind.
func (c *Copy) source() *Endpoint {
	if c.From == nil {
		return &nowhere
	}
	return c.From.Endpoint()
}

var nowhere Endpoint

func (c *Copy) size() int64 { return c.Rect.Width * c.Rect.Rows }

func byRoute(a, b *Copy) int {
	return cmp.Or(cmp.Compare(a.source().Serial, b.source().Serial), cmp.Compare(a.To.Endpoint().Serial, b.To.Endpoint().Serial))
}

// withinLink reports whether the link of c's destination makes c by itself: a fill, or a copy
// within a memory or from a peer.
func (c *Copy) withinLink() bool {
	from, to := c.source(), c.To.Endpoint()
	return (c.From == nil || from == to || from.IsDevice() && to.IsDevice() && !c.Bounces) && c.To.Mem() != nil
}

// oneCall reports whether a and b can be given to a link together.
func oneCall(a, b *Copy) bool {
	if byRoute(a, b) != 0 || a.withinLink() != b.withinLink() || a.Rows != nil || b.Rows != nil {
		return false
	}
	return !a.withinLink() || a.To.Mem() == b.To.Mem() && (a.From == nil || a.From.Mem() == b.From.Mem())
}

// Run makes copies, which it reorders. It stops at a failure, and soon after the end of ctx.
func Run(ctx context.Context, copies []*Copy) error {
	if !slices.IsSortedFunc(copies, byRoute) {
		slices.SortStableFunc(copies, byRoute)
	}
	for len(copies) > 0 {
		first, n := copies[0], 1
		for n < len(copies) && oneCall(first, copies[n]) {
			n++
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		began := observe.Now()
		counter, err := copyOnce(ctx, copies[:n])
		if halt, ok := fault.As[*transfer.Halt](err); ok {
			if done := arrived(copies[:n], halt); len(done) > 0 {
				report(done, counter, began, nil)
			}
			return ctx.Err()
		}
		report(copies[:n], counter, began, err)
		if err != nil {
			return fmt.Errorf("tracker: bringing buffer %q to %q: %w", first.To.Owner(), first.To.Endpoint().Name, err)
		}
		copies = copies[n:]
	}
	return nil
}

// arrived returns those of one call's copies that were made whole before it was stopped.
func arrived(copies []*Copy, halt *transfer.Halt) []*Copy {
	return slices.DeleteFunc(slices.Clone(copies), func(c *Copy) bool {
		switch from, to := c.source(), c.To.Endpoint(); {
		case c.Rows != nil || c.Bounces:
			return true
		case from.IsDevice():
			return !halt.Arrived(c.From.Mem(), c.Rect, false)
		case to.IsDevice():
			return !halt.Arrived(c.To.Mem(), c.Rect, true)
		default:
			return !halt.Arrived(c.To.File(), c.Rect, to.IsDisk())
		}
	})
}

// copyOnce makes copies in one call, and returns what they count as.
func copyOnce(ctx context.Context, copies []*Copy) (ledger.Counter, error) {
	first := copies[0]
	from, to := first.source(), first.To.Endpoint()
	switch {
	case first.withinLink():
	case first.From == nil:
		return ledger.Filled, nil // a home starts as zeros
	case first.Bounces:
		return ledger.Uploaded, bounce(ctx, copies)
	case from.IsDevice():
		return ledger.Downloaded, crossLink(ctx, copies, from, false)
	case to.IsDevice():
		return ledger.Uploaded, crossLink(ctx, copies, to, true)
	default:
		return crossDisk(ctx, copies, to.IsDisk())
	}
	var src device.Mem
	counter := ledger.Filled
	if first.From != nil {
		src, counter = first.From.Mem(), ledger.Local
	}
	if first.From != nil && from != to {
		counter = ledger.Peer
	} else if first.Rows != nil {
		return counter, to.Link.CopyRows(first.To.Mem(), src, *first.Rows)
	}
	rects := make([]transfer.Rect, 0, len(copies))
	for _, c := range copies {
		rects = c.appendRects(rects)
	}
	if src == nil {
		return counter, to.Link.Zero(first.To.Mem(), rects)
	}
	return counter, to.Link.Copy(first.To.Mem(), src, rects)
}

func (c *Copy) appendRects(rects []transfer.Rect) []transfer.Rect {
	if c.Rows != nil {
		return append(rects, c.Rows.Rects()...)
	}
	return append(rects, c.Rect)
}

// crossLink copies between a device and the host or the disk.
func crossLink(ctx context.Context, copies []*Copy, dev *Endpoint, up bool) error {
	parts := slices.Grow(make([]transfer.Part, 0, 1), len(copies))[:len(copies)]
	var cached []hostpin.Copy // the ends that lie in the host's cache, which may be pinned
	for i, c := range copies {
		onDevice, other := c.From, c.To
		if up {
			onDevice, other = other, onDevice
		}
		parts[i] = transfer.Part{Mem: onDevice.Mem(), Host: transfer.Host{Pinned: c.Pinned}, Rect: c.Rect}
		if other.Endpoint().IsDisk() {
			parts[i].Host.File = other.File()
			continue
		}
		parts[i].Host.Bytes = other.HostBytes()
		if chunk := other.Mem(); chunk != nil {
			if cached == nil {
				cached = make([]hostpin.Copy, len(copies))
			}
			cached[i] = hostpin.Copy{Chunk: chunk, Bytes: c.size()}
		}
	}
	if cached != nil {
		dev.Pins.Begin(cached, dev.MayPin())
		defer dev.Pins.End(cached)
	}
	for i := range cached {
		parts[i].Host.Pinned = parts[i].Host.Pinned || cached[i].Pinned
	}
	switch first := copies[0]; {
	case first.Rows != nil && up:
		return dev.Link.UploadRows(ctx, parts[0].Mem, parts[0].Host, *first.Rows, first.Turn)
	case first.Rows != nil:
		return dev.Link.DownloadRows(ctx, parts[0].Mem, parts[0].Host, *first.Rows, first.Turn)
	case up:
		return dev.Link.Upload(ctx, parts, first.Turn)
	default:
		return dev.Link.Download(ctx, parts, first.Turn)
	}
}

// bounce copies between two devices, through a little host memory.
func bounce(ctx context.Context, copies []*Copy) error {
	var hops []transfer.Hop
	for _, c := range copies {
		for _, rect := range c.appendRects(make([]transfer.Rect, 0, 1)) {
			hops = append(hops, transfer.Hop{Dst: c.To.Mem(), Src: c.From.Mem(), Rect: rect})
		}
	}
	first := copies[0]
	return first.To.Endpoint().Link.Bounce(ctx, first.source().Link, hops, first.Turn)
}

// crossDisk copies between the host and the disk, which counts as a device does.
func crossDisk(ctx context.Context, copies []*Copy, write bool) (ledger.Counter, error) {
	parts := make([]transfer.FilePart, 0, len(copies))
	for _, c := range copies {
		onHost := c.To
		if write {
			onHost = c.From
		}
		for _, rect := range c.appendRects(make([]transfer.Rect, 0, 1)) {
			parts = append(parts, transfer.FilePart{File: onHost.File(), Bytes: onHost.HostBytes(), Rect: rect})
		}
	}
	if write {
		return ledger.Uploaded, transfer.WriteFile(ctx, parts)
	}
	return ledger.Downloaded, transfer.ReadFile(ctx, parts)
}

// report marks copies as done unless they failed, and tells the statistics and observers of
// them. Their buffers share the time by bytes.
func report(copies []*Copy, counter ledger.Counter, began time.Duration, err error) {
	var total int64
	for _, c := range copies {
		total, c.Done = total+c.size(), err == nil
	}
	if copies[0].From == nil && copies[0].To.Mem() == nil {
		return
	}
	took := observe.Now() - began
	for i, bytes := 0, int64(0); i < len(copies); i++ {
		c := copies[i]
		bytes += c.size()
		if i+1 < len(copies) && copies[i+1].To.Owner() == c.To.Owner() {
			continue
		}
		share := time.Duration(float64(took) * float64(bytes) / float64(total))
		if err == nil {
			c.count(counter, bytes, share)
		}
		if to := c.To.Endpoint(); to.Observers.Any() {
			to.Observers.Tell(observe.Record{
				Kind: observe.Copy, Memory: to.MemoryID, From: c.source().MemoryID, Name: c.To.Owner().String(),
				Bytes: bytes, Start: observe.TimeOf(began), Duration: share, Err: err,
			})
		}
		bytes, began = 0, began+share
	}
}

// count charges copies like c to their ends. The host counts none but its own.
func (c *Copy) count(counter ledger.Counter, bytes int64, took time.Duration) {
	if counter != ledger.Uploaded && counter != ledger.Downloaded {
		c.To.Account().AddTimed(counter, bytes, int64(took))
		return
	}
	if !c.source().IsHost() {
		c.From.Account().AddTimed(ledger.Downloaded, bytes, int64(took))
	}
	if !c.To.Endpoint().IsHost() {
		c.To.Account().AddTimed(ledger.Uploaded, bytes, int64(took))
	}
}
