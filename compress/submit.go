package compress

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// A Submitter is a *task.Runtime or a *task.Group.
type Submitter interface {
	Submit(context.Context, task.Task) (*task.Handle, error)
}

// Submit submits t, with the plain elements of each of rows in place of its next zero argument. The
// kernel must only read them. A task that decodes goes first for each run that is coded, and if that
// fails, so does t.
//
// Such tasks share the decoder's scratch in their memory, so they run there in the order of submission. The
// scratch stays until Close. When it has to grow, Submit waits for the tasks that use it.
//
// Submit picks one of the devices that t allows, and the same rows get the same device. After an
// error t is not queued, though a decoding task may be.
func (d *Decoder) Submit(ctx context.Context, to Submitter, t task.Task, rows ...Rows) (*task.Handle, error) {
	if to == nil {
		return nil, errorf(tracker.ErrInvalid, "nil Submitter")
	}
	if len(rows) == 0 {
		return to.Submit(ctx, t)
	}
	t.Args = slices.Clone(t.Args)
	coded, err := fillPlain(t.Args, rows)
	switch {
	case err != nil:
		return nil, err
	case len(coded) == 0:
		return to.Submit(ctx, t)
	}
	if err := d.takeTurn(ctx); err != nil {
		return nil, err
	}
	defer d.turn.end()

	memories := d.memoriesFor(&t)
	if len(memories) == 0 {
		return nil, errorf(task.ErrNoDevice, "decoding for a task")
	}
	for i := range memories {
		var h *task.Handle
		h, err = d.submitOn(ctx, memories[(coded[0].tile+i)%len(memories)], to, t, coded)
		if err == nil || ctx.Err() != nil || errors.Is(err, tracker.ErrInvalid) || errors.Is(err, task.ErrCanceled) { // no other would do better
			return h, err
		}
	}
	return nil, err
}

// A codedArg is an argument that needs decoding.
type codedArg struct {
	run
	index int // among the task's arguments
	tile  int // differs by one between neighbouring runs of a size, and between matrices, to spread them over devices
}

// fillPlain sets the zero arguments whose rows need no decoding, and returns the others.
func fillPlain(args []task.Arg, rows []Rows) (coded []codedArg, _ error) {
	zeros := 0
	for i := range args {
		if !reflect.ValueOf(&args[i]).Elem().IsZero() {
			continue
		}
		if zeros++; zeros > len(rows) {
			continue
		}
		r := rows[zeros-1]
		switch run, err := r.locate(); {
		case err != nil:
			return nil, err
		case run.pages == 0:
			args[i] = task.Data(run.stored)
		default:
			coded = append(coded, codedArg{run, i, r.matrix.serial + r.lo/(r.hi-r.lo)})
		}
	}
	if zeros != len(rows) {
		return nil, errorf(tracker.ErrInvalid, "%d runs of rows for %d zero arguments", len(rows), zeros)
	}
	return coded, nil
}

// memoriesFor lists where t may run. The runtime cannot be left to choose: it might part t from its
// decoding tasks, and the plain elements would then cross two links.
func (d *Decoder) memoriesFor(t *task.Task) []*tracker.Memory {
	switch {
	case t.Host != nil:
		return []*tracker.Memory{d.tracker.Host()}
	case len(t.On) > 0:
		return slices.DeleteFunc(slices.Clone(t.On), func(m *tracker.Memory) bool { return !suits(m, t) })
	}
	return slices.DeleteFunc(d.tracker.Memories(), func(m *tracker.Memory) bool { return !suits(m, t) })
}

func suits(m *tracker.Memory, t *task.Task) bool {
	dev := m.Device()
	return dev != nil && dev.Err() == nil && (len(t.Kinds) == 0 || slices.Contains(t.Kinds, dev.Info().Kind))
}

// submitOn submits the decoding tasks and then t, for one memory. It needs d's turn, or another
// decoding task could come between them.
func (d *Decoder) submitOn(ctx context.Context, m *tracker.Memory, to Submitter, t task.Task, coded []codedArg) (_ *task.Handle, err error) {
	size := 0
	for _, c := range coded {
		size += c.scratchBytes()
	}
	if d.scratch[m].Len() < size {
		if err := d.replaceScratch(ctx, m, size); err != nil {
			return nil, err
		}
		defer func() {
			if err != nil { // or a task that was too large would keep the room from all others
				err = errors.Join(err, d.dropScratch(ctx, m))
			}
		}()
	}
	scratch, on, at := d.scratch[m], []*tracker.Memory{m}, 0
	if t.Host == nil {
		t.On = on
	}
	for _, c := range coded {
		decoding := task.Task{On: on, Priority: t.Priority, Args: []task.Arg{
			task.Data(scratch.Write(at, at+c.plainBytes())), task.Data(c.stored), task.Value(uint32(c.first)), task.Value(int32(c.elements)),
		}}
		if t.Host != nil {
			decoding.Host = decodeInGo
		} else {
			decoding.Kernel = program.Kernel(kernelName)
			decoding.Global, decoding.Local = c.grid()
		}
		h, err := to.Submit(ctx, decoding)
		if err != nil {
			return nil, err
		}
		t.After = append(slices.Clip(t.After), h) // or t would read older rows if h failed before t was queued
		t.Args[c.index] = task.Data(scratch.Read(at, at+c.plainBytes()))
		at += c.scratchBytes()
	}
	return to.Submit(ctx, t)
}

// scratchBytes is whole pages, so that the next argument is aligned.
func (c codedArg) scratchBytes() int { return (c.plainBytes() + pageBytes - 1) / pageBytes * pageBytes }
