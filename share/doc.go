// Package share lets the processes of one user on one machine share buffers and a
// device's budget, and wait for each other's work. There is no daemon, and any
// process may be killed at any moment.
//
// [Create] and [Open] give an ordinary [tracker.Buffer] whose host bytes are in
// shared memory. Its leases exclude those of other processes, exact to the byte,
// and see the last write from any of them:
//
//	buf, err := share.Create[float32](ctx, t, "frames", n) // in one process
//	buf, err := share.Open[float32](ctx, t, "frames")      // in the others
//	l, err := gpu.Acquire(ctx, buf.Read(lo, hi))
//
// With [OnDevice], the bytes lie in one allocation on a device instead, which every
// process maps.
//
// [Attach] attaches a device under a named budget. [Publish] and [Follow] are the
// two ends of a feed, which carries the success or failure of named pieces of work.
//
// Buffers, budgets and feeds each live in a segment: a file in /dev/shm, private
// to the user. They share one set of names, each of 1 to 200 letters, digits, '_',
// '-' or '.', with no '.' first. A segment lasts as long as some process has it
// open.
//
// When a process dies, its leases and its share of a budget return to the others.
// Bytes that it could have been writing give [tracker.ErrLost] until they are
// rewritten, and its unfinished work gives [ErrAbandoned]. A process that is only
// stopped keeps what it has, and delays others as long as their contexts last.
//
// Everything here is safe for concurrent use. It needs Linux; elsewhere each
// function returns [errors.ErrUnsupported].
package share
