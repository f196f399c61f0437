package clmem

import (
	"errors"
	"fmt"
	"os"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/stream"
)

// OpenCL cannot export memory. But the memory of a CPU device is the host's, so there a
// buffer can lie in pages that processes share.

// AllocShared is called only for a CPU device.
func (d *driver) AllocShared(size int64, s *device.Shared) (stream.Block, error) {
	if err := errors.Join(d.checkInPlace(), d.prepareFills(size)); err != nil {
		return stream.Block{}, err
	}
	made := *s
	pages, err := hostmem.MapShared(&made, size)
	if err != nil {
		return stream.Block{}, err
	}
	m, err := d.context.Over(pages)
	if err != nil {
		if s.File == nil {
			err = errors.Join(err, made.File.Close())
		}
		return stream.Block{}, errors.Join(err, hostmem.Unmap(pages))
	}
	*s = made
	b := d.newBlock(m, size)
	b.State.(*views).pages = pages
	return b, nil
}

// checkInPlace refuses a driver that works on a copy of a buffer's host memory, as the
// specification allows. Other processes would not see what it writes.
func (d *driver) checkInPlace() (err error) {
	page, err := hostmem.Map(int64(os.Getpagesize()))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, hostmem.Unmap(page)) }()
	q, err := d.context.NewQueue(d.id, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, q.Release()) }()
	m, err := d.context.Over(page)
	if err != nil {
		return err
	}
	_, err = q.Write(m, 0, []byte{1}, cl.Sync{Block: true})
	if err = errors.Join(err, q.Finish()); err == nil && page[0] != 1 {
		err = fmt.Errorf("%w: the driver of %s copies host memory, so processes cannot share a buffer on it", errors.ErrUnsupported, d.name)
	}
	return errors.Join(err, m.Release())
}
