package transfer

import "unsafe"

// pack copies h's rows into a stage.
func (h *hostRows) pack(stage []byte) {
	r := &h.rect
	for i, row := range h.list {
		copy(stage[r.Dst+int64(i)*r.Width:][:r.Width], h.bytes[r.Src+int64(row)*h.pitch:])
	}
	if h.list == nil {
		r.copyHost(stage, h.bytes)
	}
}

// unpack undoes pack. It is the last use of h.
func (h *hostRows) unpack(stage []byte) {
	r := &h.rect
	for i, row := range h.list {
		copy(h.bytes[r.Src+int64(row)*h.pitch:][:r.Width], stage[r.Dst+int64(i)*r.Width:])
	}
	if h.list == nil {
		r.reverse()
		r.copyHost(h.bytes, stage)
	}
}

// copyHost does r, which is not empty, within host memory.
func (r *Rect) copyHost(dst, src []byte) {
	dstSpan, srcSpan := r.spans()
	dst, src = dst[r.Dst:][:dstSpan], src[r.Src:][:srcSpan]
	switch r.Width {
	case 1:
		copyRows[[1]byte](*r, dst, src)
	case 2:
		copyRows[[2]byte](*r, dst, src)
	case 4:
		copyRows[[4]byte](*r, dst, src)
	case 8:
		copyRows[[8]byte](*r, dst, src)
	case 16:
		copyRows[[16]byte](*r, dst, src)
	default:
		for row := range r.Rows {
			copy(dst[row*r.DstPitch:][:r.Width], src[row*r.SrcPitch:])
		}
	}
}

// copyRows copies rows that are one Row each, between slices that span them. Each row
// of a column misses the cache, and a loop with no call keeps many misses in flight.
func copyRows[Row any](r Rect, dst, src []byte) {
	for row := range r.Rows {
		*(*Row)(unsafe.Pointer(&dst[row*r.DstPitch])) = *(*Row)(unsafe.Pointer(&src[row*r.SrcPitch]))
	}
}
