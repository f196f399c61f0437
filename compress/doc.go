// Package compress keeps read-only matrices of bfloat16 in about three quarters of their size,
// with no loss. They stay coded on the host, on the link and on the device, so more of them
// fit and fewer bytes move.
//
// A [Coder] makes a [Matrix] from a slice or a file. A [Decoder] gives any run of its rows to a
// task, in place of a zero argument:
//
//	args := []task.Arg{task.Data(y.Write(lo, hi)), task.Data(x.Read(0, cols)), {}}
//	h, err := decoder.Submit(ctx, rt, task.Task{Kernel: product, Global: grid, Args: args}, w.Rows(lo, hi))
//
// [Decoder.Decode] does that for a program that takes its own leases. Errors match those of
// packages tracker and task. Everything here is safe for concurrent use.
package compress

// The tracker does not know of this package: coded bytes are an ordinary buffer.
//
//	page      the unit of the coded form, which decodes by itself           page.go, decode.cl
//	window    the 15 exponents that a page has codes for                    window.go
//	piece     the rows that one core codes at a time                        pieces.go
//	scratch   where a decoding task leaves rows for the task that follows   scratch.go
