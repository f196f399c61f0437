package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A speller turns a token's piece back into text, by the steps of tokenizer.json's decoder.
//
// The program continues a prompt, so it leaves out what a decoder does only at the start of a text.
// Otherwise the first word would lose the space before it.
type speller struct {
	steps []func(piece string) string
	fused bool // the decoder has joined the pieces, so its later steps see the whole text
}

// add appends the steps of s, which may be nil.
func (d *speller) add(s *stage) error {
	replace := func(old, with string) {
		d.steps = append(d.steps, func(piece string) string { return strings.ReplaceAll(piece, old, with) })
	}
	switch {
	case s == nil: // with no decoder, spaces join the pieces
		d.steps = append(d.steps, func(piece string) string { return " " + piece })
	case s.Type == "Sequence":
		for _, inner := range s.Decoders {
			if err := d.add(inner); err != nil {
				return err
			}
		}
	case s.Type == "Fuse":
		d.fused = true
	case s.Type == "Strip" && d.fused && s.Stop == 0:
	case d.fused:
		return fmt.Errorf("its decoder %q is unknown after Fuse", s.Type)
	case s.Type == "Replace" && s.Pattern.Regex == "":
		replace(s.Pattern.String, s.Content)
	case s.Type == "Metaspace":
		replace(s.Replacement, " ")
	case s.Type == "ByteFallback":
		d.steps = append(d.steps, fromBytePiece)
	case s.Type == "ByteLevel":
		d.steps, d.fused = append(d.steps, fromByteRunes), true
	default:
		return fmt.Errorf("its decoder %q is unknown, or has unknown options", s.Type)
	}
	return nil
}

func (d *speller) spell(piece string) string {
	for _, step := range d.steps {
		piece = step(piece)
	}
	return piece
}

func bytePiece(b byte) string { return fmt.Sprintf("<0x%02X>", b) }

func fromBytePiece(piece string) string {
	if b, err := strconv.ParseUint(strings.Trim(piece, "<>"), 0, 8); err == nil && piece == bytePiece(byte(b)) {
		return string([]byte{byte(b)})
	}
	return piece
}

// fromByteRunes undoes toByteRunes. A marker may have other characters, and then stays as it is.
func fromByteRunes(piece string) string {
	var text []byte
	for _, r := range piece {
		b := slices.Index(byteRunes[:], r)
		if b < 0 {
			return piece
		}
		text = append(text, byte(b))
	}
	return string(text)
}
