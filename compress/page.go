package compress

import "encoding/binary"

// A bfloat16 has a sign, 8 bits of exponent and 7 of mantissa. The coded form is a row of pages. A
// page has a fixed size, and as many elements as fit. So a kernel finds every page with no index,
// and any run of elements lies in one run of pages. decode.cl reads the same layout:
//
//	header      the index of the page's first element, modulo 2³²; then its number of elements
//	            (12 bits), its number of exceptions (12) and its window's lowest exponent (8)
//	groups      for eight elements, a byte each of sign and mantissa, and then a nibble each
//	exceptions  from the end of the page backwards: an index within the page (16 bits) and a value (16)
//
// A nibble counts from the lowest exponent, except for zeroCode. An element with any other exponent
// is an exception, and its place in the group means nothing. Bytes are in the order of elements
// 0 4 1 5 2 6 3 7, and nibbles in the order 0 2 4 6 1 3 5 7, since whole words then convert with
// shifts and masks. Words are little-endian.
const (
	// A smaller page spends more on its header. A larger one wastes more at the end of each piece.
	// It is also a multiple of devices' alignments, or leases would need copies within the device.
	pageBytes = 4096

	headerBytes, groupBytes, exceptionBytes = 8, 12, 4

	elementBytes    = 2
	groupElements   = 8
	plainGroupBytes = groupElements * elementBytes

	// zeroCode stands for the exponent of zeros and subnormals, which would otherwise all be exceptions.
	zeroCode = 15
)

// A word times one of these has the word in every byte, or in every element.
const eachByte, eachElement = 0x0101010101010101, 0x0001000100010001

type page [pageBytes]byte

type header struct {
	first                        uint32
	elements, exceptions, lowest int
}

func (p *page) header() header {
	counts := int(binary.LittleEndian.Uint64(p[:]) >> 32)
	return header{binary.LittleEndian.Uint32(p[:]), counts & 0xfff, counts >> 12 & 0xfff, counts >> 24 & 0xff}
}

func (p *page) setHeader(h header) {
	binary.LittleEndian.PutUint32(p[:], h.first)
	binary.LittleEndian.PutUint32(p[4:], uint32(h.elements)|uint32(h.exceptions)<<12|uint32(h.lowest)<<24)
}

// encode fills p from the start of plain, whose first element has the given index. It returns
// the number of bytes of plain that it took.
func (p *page) encode(plain []byte, first, lowest int) (taken int) {
	front, back := headerBytes, pageBytes
	for taken < len(plain) {
		groups := encodeRegular(p[front:back], plain[taken:], uint64(lowest))
		front, taken = front+groups*groupBytes, taken+groups*plainGroupBytes

		rest := plain[taken:min(taken+plainGroupBytes, len(plain))]
		regular, exceptions, n := takeExceptions(rest, taken/elementBytes, lowest)
		if len(rest) == 0 || back-front < groupBytes+n*exceptionBytes {
			break
		}
		encodeRegular(p[front:back], regular[:], uint64(lowest))
		front, taken = front+groupBytes, taken+len(rest)
		for _, e := range exceptions[:n] {
			back -= exceptionBytes
			binary.LittleEndian.PutUint32(p[back:], e)
		}
	}
	clear(p[front:back])
	p.setHeader(header{uint32(first), taken / elementBytes, (pageBytes - back) / exceptionBytes, lowest})
	return taken
}

// takeExceptions splits at most one group, which starts at an index of its page, into n exceptions
// and a whole group with zeros in their places.
func takeExceptions(plain []byte, index, lowest int) (regular [plainGroupBytes]byte, exceptions [groupElements]uint32, n int) {
	for i := range len(plain) / elementBytes {
		v := binary.LittleEndian.Uint16(plain[i*elementBytes:])
		if e := exponent(v); e != 0 && uint(e-lowest) >= windowSize {
			exceptions[n], v = uint32(index+i)|uint32(v)<<16, 0
			n++
		}
		binary.LittleEndian.PutUint16(regular[i*elementBytes:], v)
	}
	return regular, exceptions, n
}

func exponent(v uint16) int { return int(v >> 7 & 0xff) }

// encodeRegular codes whole groups, up to one that has an exception or does not fit, and returns
// their number. Nearly all the time of coding goes here.
func encodeRegular(coded, plain []byte, lowest uint64) (groups int) {
	const low7, lowBytes = 0x7f * eachByte, 0xff * eachElement
	most := min(len(coded)/groupBytes, len(plain)/plainGroupBytes)
	for ; groups < most; groups++ {
		from, to := (*[plainGroupBytes]byte)(plain[groups*plainGroupBytes:]), (*[groupBytes]byte)(coded[groups*groupBytes:])
		a, b := binary.LittleEndian.Uint64(from[:]), binary.LittleEndian.Uint64(from[8:])
		lows, highs := a&lowBytes|b<<8&^lowBytes, a>>8&lowBytes|b&^lowBytes
		exponents := highs&low7<<1 | lows>>7&eachByte
		zeros := ^(exponents&low7 + low7 | exponents) >> 7 & eachByte // a one in each byte that is zero
		codes := exponents - (eachByte-zeros)*lowest
		if (codes|(codes+eachByte))&(0xf0*eachByte) != 0 { // a byte is 15 or more, or has borrowed
			break
		}
		codes |= zeros * zeroCode
		binary.LittleEndian.PutUint64(to[:], lows&low7|highs&^low7)
		binary.LittleEndian.PutUint32(to[8:], uint32(codes|codes>>28))
	}
	return groups
}

// decode writes those of p's elements that lie in plain, whose first element has the given index.
func (p *page) decode(plain []byte, first uint32) {
	h := p.header()
	var all [pageBytes / groupBytes * plainGroupBytes]byte
	for g := 0; g*groupElements < h.elements; g++ {
		from, to := p[headerBytes+g*groupBytes:], all[g*plainGroupBytes:]
		bytes, nibbles := binary.LittleEndian.Uint64(from), uint64(binary.LittleEndian.Uint32(from[8:]))
		codes := nibbles | nibbles>>4<<32
		binary.LittleEndian.PutUint64(to, decodeFour(bytes, codes, uint64(h.lowest)))
		binary.LittleEndian.PutUint64(to[8:], decodeFour(bytes>>8, codes>>8, uint64(h.lowest)))
	}
	for i := range h.exceptions {
		e := p[pageBytes-(i+1)*exceptionBytes:]
		copy(all[int(binary.LittleEndian.Uint16(e))*elementBytes:], e[2:exceptionBytes])
	}
	at := int(int32(h.first-first)) * elementBytes // negative if the page starts before plain
	copy(plain[max(at, 0):], all[max(-at, 0):h.elements*elementBytes])
}

// decodeFour makes four elements, from the low byte and the low nibble of each 16 bits.
func decodeFour(bytes, codes, lowest uint64) uint64 {
	codes &= 0xf * eachElement
	zeros := (codes + eachElement) >> 4 & eachElement
	exponents := (codes + lowest*eachElement) &^ (zeros * 0xff)
	return bytes&(0x80*eachElement)<<8 | exponents<<7 | bytes&(0x7f*eachElement)
}
