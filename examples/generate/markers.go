package main

import (
	"bytes"
	"encoding/json"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A marker is an added token, such as <s>. Markers are found before a text is cut into words.
type marker struct {
	ID         int
	Content    string
	SingleWord bool  `json:"single_word"` // it counts only between the edges of words
	LStrip     bool  // it takes in the spaces before it
	RStrip     bool  // and those after it
	Normalized *bool // it is looked for after the normalizer has run
	Special    bool

	namedBy string // the setting, such as pad_token, if it is known only from that
}

// UnmarshalJSON takes a marker's text alone too.
func (m *marker) UnmarshalJSON(text []byte) error {
	if bytes.HasPrefix(text, []byte(`"`)) {
		m.Special = true
		return json.Unmarshal(text, &m.Content)
	}
	return decodeSettings(text, m, "__type")
}

func (m *marker) normalized() bool {
	if m.Normalized == nil {
		return !m.Special
	}
	return *m.Normalized
}

// A markerSet finds markers by their text.
type markerSet struct {
	byText  map[string]*marker
	pattern *regexp.Regexp
}

func newMarkerSet(byText map[string]*marker) (s markerSet, err error) {
	quoted := []string{`[^\s\S]`} // which matches nothing
	for text := range byText {
		quoted = append(quoted, regexp.QuoteMeta(text))
	}
	s.byText = byText
	if s.pattern, err = regexp.Compile(strings.Join(quoted, "|")); err == nil {
		s.pattern.Longest()
	}
	return s, err
}

// A part of a prompt is a marker, or else some text.
type part struct {
	marker *marker
	text   string
}

// split returns the markers in text, and what lies between them.
func (s markerSet) split(text string) (parts []part) {
	at := 0
	for _, match := range s.pattern.FindAllStringIndex(text, -1) {
		before, after, m := text[:match[0]], text[match[1]:], s.byText[text[match[0]:match[1]]]
		left, _ := utf8.DecodeLastRuneInString(before)
		right, _ := utf8.DecodeRuneInString(after)
		if m.SingleWord && (isInWords(left) || isInWords(right)) {
			continue
		}
		if m.LStrip {
			before = strings.TrimRightFunc(before, unicode.IsSpace)
		}
		if m.RStrip {
			after = strings.TrimLeftFunc(after, unicode.IsSpace)
		}
		if at < len(before) {
			parts = append(parts, part{text: before[at:]})
		}
		parts, at = append(parts, part{marker: m}), len(text)-len(after)
	}
	if at < len(text) {
		parts = append(parts, part{text: text[at:]})
	}
	return parts
}

// isInWords is \w as Unicode defines it. Go's own is ASCII.
func isInWords(r rune) bool {
	return unicode.In(r, unicode.L, unicode.Nl, unicode.Other_Alphabetic, unicode.M, unicode.Nd, unicode.Pc, unicode.Join_Control)
}
