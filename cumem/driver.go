package cumem

import (
	"errors"
	"sync"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cu"
	"github.com/residency/residency/internal/pages"
	"github.com/residency/residency/internal/stream"
)

// A driver is a stream.Driver.
type driver struct {
	// Immutable.
	Descriptor
	lib      *cu.Lib
	context  cu.Context
	retained bool // the context is the primary one, and we hold a reference

	peers sync.Map // *driver to bool: the answers of Reaches for other contexts
}

// in runs f on a locked thread whose current context is c.
func (d *driver) in(c cu.Context, f func() error) error {
	if err := d.lib.Enter(c); err != nil {
		return err
	}
	defer d.lib.Leave()
	return f()
}

// do is in for the driver's own context.
func (d *driver) do(f func() error) error { return d.in(d.context, f) }

func (d *driver) Alloc(size int64) (stream.Block, error) {
	var p cu.Ptr
	err := d.do(func() (err error) {
		p, err = d.lib.Alloc(size)
		return err
	})
	return stream.Block{Handle: uint64(p), Size: size}, err
}

// inspect checks memory that the caller allocated.
func (d *driver) inspect(p cu.Ptr, size int64) (stream.Block, error) {
	if p == 0 || p%align != 0 || size <= 0 {
		return stream.Block{}, stream.Invalid("import of %d bytes at %#x: want some, at a multiple of %d", size, p, align)
	}
	return stream.Block{Handle: uint64(p), Size: size}, d.do(func() error {
		base, total, err := d.lib.Allocation(p)
		if err != nil {
			return err
		}
		switch owner, err := d.lib.Owner(p); {
		case err != nil:
			return err
		case owner != d.id:
			return stream.Invalid("import of another device's memory")
		case size > total-int64(p-base):
			return stream.Invalid("import of %d bytes at offset %d of an allocation of %d", size, p-base, total)
		}
		return nil
	})
}

func (d *driver) Free(b stream.Block, imported bool) error {
	if imported {
		return nil
	}
	if m, ok := b.State.(*mapping); ok {
		return d.do(func() error { return d.lib.Unmap(m.at, m.size) })
	}
	return d.do(func() error { return d.lib.Free(cu.Ptr(b.Handle)) })
}

// A registration dies with the context that made it, while other devices may
// still hold it. So it keeps that context alive, if it is ours to keep.
type registration struct {
	host  []byte
	maker *driver
}

func (d *driver) Pin(request device.Pin) (any, error) {
	if d.retained {
		if _, err := d.lib.RetainPrimary(d.id); err != nil {
			return nil, err
		}
	}
	if err := d.do(func() error { return d.register(request) }); err != nil {
		return nil, errors.Join(err, d.releaseContext())
	}
	return registration{request.Host, d}, nil
}

// register needs the context. The driver refuses read-only memory and mapped files
// unless it is told that they are only read, and a download there would then fault.
func (d *driver) register(request device.Pin) error {
	host := request.Host
	err := d.lib.Register(host, false)
	if err != nil && (request.ReadOnly || pages.ReadOnly(host) == len(host)) {
		return d.lib.Register(host, true)
	}
	return err
}

// callersPin is stream.Config.CallersPin.
func (d *driver) callersPin(host []byte) int64 {
	var n int64
	if err := d.do(func() (err error) {
		n, err = d.lib.Registered(host)
		return err
	}); err != nil {
		return 0
	}
	return n
}

func (d *driver) Unpin(token any) error {
	r, context := token.(registration), d.context
	if r.maker.retained {
		context = r.maker.context
	}
	return errors.Join(d.in(context, func() error { return d.lib.Unregister(r.host) }), r.maker.releaseContext())
}

func (d *driver) Reaches(src stream.Driver) bool {
	other, ok := src.(*driver)
	if !ok || other.context == d.context {
		return ok
	}
	answer, ok := d.peers.Load(other)
	if !ok {
		// Without access enabled, the driver would copy by way of the host.
		can, err := d.lib.CanAccessPeer(d.id, other.id)
		can = can && err == nil && d.do(func() error { return d.lib.EnablePeer(other.context) }) == nil
		answer, _ = d.peers.LoadOrStore(other, can)
	}
	return answer.(bool)
}

func (d *driver) NewQueue() (stream.Queue, error) { return d.newQueue(0) }

func (d *driver) Query(event uintptr) (done bool, err error) {
	err = d.do(func() (err error) {
		done, err = d.lib.Query(cu.Event(event))
		return err
	})
	return done || err != nil, err
}

// Sleep polls, as our events wake no thread. Each pause is a share of the time so far, which
// bounds both how late it returns and what a long wait costs. It leaves errors for Query to find.
func (d *driver) Sleep(event uintptr) {
	const share, least, most = 32, 20 * time.Microsecond, time.Millisecond
	for start := time.Now(); ; {
		pause(min(max(time.Since(start)/share, least), most))
		if done, _ := d.Query(event); done {
			return
		}
	}
}

func (d *driver) Close() error {
	d.gauge.remove(d)
	return d.releaseContext()
}

// releaseContext drops the reference that Open or Pin took, if they took one.
func (d *driver) releaseContext() error {
	if !d.retained {
		return nil
	}
	return d.lib.ReleasePrimary(d.id)
}
