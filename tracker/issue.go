package tracker

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/tracker/internal/ledger"
)

// issue makes the copies of moves, and publishes those that succeed. It holds no lock.
func issue(moves []*move) error {
	direct := make([]*copyOp, 0, 4)
	var down, up []*copyOp
	for _, f := range moves {
		n := len(f.copies)
		if f.toHost != nil {
			n -= len(f.toHost.copies)
			down, up = appendRefs(down, f.toHost.copies), appendRefs(up, f.copies[n:])
		}
		direct = appendRefs(direct, f.copies[:n])
	}
	err := copyAll(direct)
	if err == nil && down != nil {
		err = relay(down, up)
	}
	for _, f := range moves {
		if f.toHost != nil {
			f.toHost.publish()
		}
		f.publish()
	}
	return err
}

func appendRefs(refs []*copyOp, ops []copyOp) []*copyOp {
	refs = slices.Grow(refs, len(ops))
	for i := range ops {
		refs = append(refs, &ops[i])
	}
	return refs
}

// relay copies down to the host and up again, in pieces, so that the two overlap.
func relay(down, up []*copyOp) error {
	var total int64
	for _, c := range down {
		total += c.box.Size()
	}
	var ends []int
	for i, size := 0, int64(0); i < len(down); i++ {
		if size += down[i].box.Size(); size >= transfer.RelayPiece(total)*3/4 || i == len(down)-1 {
			ends, size = append(ends, i+1), 0
		}
	}
	arrived, downErr := make(chan int, len(ends)), error(nil)
	download := func() {
		defer close(arrived)
		for from, i := 0, 0; i < len(ends); from, i = ends[i], i+1 {
			if downErr = copyAll(down[from:ends[i]]); downErr != nil {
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
			err, from = copyAll(up[from:end]), end
		}
	}
}

// source returns the memory that c reads, or nil for a fill.
func (c *copyOp) source() *Memory {
	if c.src == nil {
		return nil
	}
	return c.src.memory
}

func byRoute(a, b *copyOp) int {
	if from, other := a.source(), b.source(); from != other {
		return cmp.Compare(from.id().Serial, other.id().Serial)
	}
	return bySerial(a.dst.memory, b.dst.memory)
}

// withinLink reports whether the link of c's destination makes c by itself: a fill, or a copy
// within a memory or from a peer.
func (c *copyOp) withinLink() bool {
	from, to := c.source(), c.dst.memory
	return c.dst.storage != nil && (from == nil || from == to || from.isDevice() && to.isDevice())
}

// oneCall reports whether a and b can be given to a link together.
func oneCall(a, b *copyOp) bool {
	switch {
	case byRoute(a, b) != 0 || a.withinLink() != b.withinLink():
		return false
	case !a.withinLink():
		return true
	}
	return a.dst.mem == b.dst.mem && (a.src == nil || a.src.mem == b.src.mem)
}

// copyAll makes ops, which it reorders, in as few calls as it can. It stops at a failure.
func copyAll(ops []*copyOp) error {
	if !slices.IsSortedFunc(ops, byRoute) {
		slices.SortStableFunc(ops, byRoute)
	}
	for len(ops) > 0 {
		n := 1
		for n < len(ops) && oneCall(ops[0], ops[n]) {
			n++
		}
		began := clock()
		counter, err := copyOnce(ops[:n])
		if report(ops[:n], counter, began, err); err != nil {
			return fmt.Errorf("tracker: bringing buffer %q to %q: %w", ops[0].dst.st.buf.name(), ops[0].dst.memory, err)
		}
		ops = ops[n:]
	}
	return nil
}

// copyOnce makes ops in one call, and returns what they count as.
func copyOnce(ops []*copyOp) (ledger.Counter, error) {
	first, from, to := ops[0], ops[0].source(), ops[0].dst.memory
	for _, c := range ops {
		if err := c.dst.prepareFor(c.box); err != nil {
			return ledger.Filled, err
		}
	}
	switch {
	case first.withinLink():
	case from == nil:
		return ledger.Filled, nil // a home on the host starts as zeros
	case from.isDevice() || to.isDevice():
		return crossLink(ops, from, to)
	default:
		return crossDisk(ops, to)
	}
	rects := make([]transfer.Rect, len(ops))
	for i, c := range ops {
		rects[i] = c.rect
	}
	switch from {
	case nil:
		return ledger.Filled, to.link.Zero(first.dst.mem, rects)
	case to:
		return ledger.Local, to.link.Copy(first.dst.mem, first.src.mem, rects)
	}
	return ledger.Peer, to.link.Copy(first.dst.mem, first.src.mem, rects)
}

// crossLink copies between a device and the host or the disk.
func crossLink(ops []*copyOp, from, to *Memory) (ledger.Counter, error) {
	parts := slices.Grow(make([]transfer.Part, 0, 1), len(ops))[:len(ops)]
	for i, c := range ops {
		onDevice, other := c.dst, c.src
		if from.isDevice() {
			onDevice, other = other, onDevice
		}
		parts[i] = transfer.Part{Mem: onDevice.mem, Host: transfer.Host{Pinned: c.pinned}, Rect: c.rect}
		if other.memory.isDisk() {
			parts[i].Host.File = other.st.store
		} else {
			parts[i].Host.Bytes = other.hostBytes()
		}
	}
	m := to
	if from.isDevice() {
		m = from
	}
	if cached := m.beginCachedCopies(ops, parts); cached != nil {
		defer m.hostLink.End(cached)
	}
	if m == from {
		return ledger.Downloaded, m.link.Download(parts, ops[0].turn)
	}
	return ledger.Uploaded, m.link.Upload(parts, ops[0].turn)
}

// crossDisk copies between the host and the disk, which counts as a device does.
func crossDisk(ops []*copyOp, to *Memory) (ledger.Counter, error) {
	parts := make([]transfer.FilePart, len(ops))
	for i, c := range ops {
		onHost := c.dst
		if to.isDisk() {
			onHost = c.src
		}
		parts[i] = transfer.FilePart{File: onHost.st.store, Bytes: onHost.hostBytes(), Rect: c.rect}
	}
	if to.isDisk() {
		return ledger.Uploaded, transfer.WriteFile(parts)
	}
	return ledger.Downloaded, transfer.ReadFile(parts)
}

// report marks ops as done unless they failed, and tells the statistics and observers of
// them. Their buffers share the time by bytes.
func report(ops []*copyOp, counter ledger.Counter, began time.Duration, err error) {
	var total int64
	for _, c := range ops {
		total, c.done = total+c.box.Size(), err == nil
	}
	if ops[0].src == nil && ops[0].dst.storage == nil {
		return
	}
	took := clock() - began
	for i, bytes := 0, int64(0); i < len(ops); i++ {
		c := ops[i]
		if bytes += c.box.Size(); i+1 < len(ops) && ops[i+1].dst.st == c.dst.st {
			continue
		}
		share := time.Duration(float64(took) * float64(bytes) / float64(total))
		if err == nil {
			c.count(counter, bytes, share)
		}
		if c.dst.memory.t.observers.Any() {
			c.dst.tell(hook.Record{Kind: hook.Copy, From: c.source().id(), Bytes: bytes, Duration: share, Err: err}, began)
		}
		bytes, began = 0, began+share
	}
}

// count charges copies like c to their ends. The host counts none but its own.
func (c *copyOp) count(counter ledger.Counter, bytes int64, took time.Duration) {
	if counter != ledger.Uploaded && counter != ledger.Downloaded {
		c.dst.count.AddTimed(counter, bytes, int64(took))
		return
	}
	if !c.src.memory.isHost() {
		c.src.count.AddTimed(ledger.Downloaded, bytes, int64(took))
	}
	if !c.dst.memory.isHost() {
		c.dst.count.AddTimed(ledger.Uploaded, bytes, int64(took))
	}
}
